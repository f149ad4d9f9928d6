//! The insides of the `work-server`, `client-runner` and `zklb` commands. This is not an API:
//! programs use `zklb-server` and `zklb-client`, as the commands themselves do.
#![doc(hidden)]

mod demo;
mod flags;
mod launch;
pub mod runner;
mod terminal;
pub mod tool;
pub mod work_server;
mod zookeeper;

pub use launch::launch;
