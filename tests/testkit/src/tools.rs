//! Other people's programs.

pub(crate) mod browser;
pub(crate) mod compiled;
pub(crate) mod java;
pub(crate) mod pki;
pub(crate) mod program;
pub(crate) mod python_module;
