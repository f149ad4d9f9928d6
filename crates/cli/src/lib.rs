//! The insides of the `work-server`, `client-runner` and `zklb` commands. This is not an API:
//! programs use `zklb-server` and `zklb-client`, as the commands themselves do.
#![doc(hidden)]

mod admin;
mod command_line;
mod completions;
mod config;
mod dashboard;
mod demo;
mod drain;
mod elect;
mod flags;
mod launch;
mod lock;
mod log;
mod protect;
mod relay_flags;
mod reload;
pub mod runner;
mod signals;
mod status;
mod target;
mod terminal;
mod tls_flags;
pub mod tool;
pub mod work_server;
mod wrapper;
mod zookeeper;
mod zookeeper_flags;

pub use launch::launch;
