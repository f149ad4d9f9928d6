//! Child processes, and what the kernel knows of them.

#[cfg(target_os = "linux")]
pub(crate) mod host;
#[cfg(target_os = "linux")]
pub(crate) mod namespace;
pub(crate) mod process;
#[cfg(target_os = "linux")]
pub mod procfs;
