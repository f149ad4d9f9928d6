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
mod relay_flags;
pub mod runner;
mod signals;
mod status;
mod target;
mod terminal;
pub mod tool;
pub mod work_server;
mod wrapper;
mod zookeeper;

pub use launch::launch;
