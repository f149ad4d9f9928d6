//! The insides of the `work-server`, `client-runner` and `zklb` commands. This is not an API:
//! programs use `zklb-server` and `zklb-client`, as the commands themselves do.
#![doc(hidden)]

mod flags;
mod process;
pub mod runner;
mod sidecars;
pub mod tool;
pub mod work_server;

pub use process::launch::launch;
