//! Stock tonic channels in a process of their own, which is the benchmark's binary in another role.

use std::env;
use std::process::Command;

use zklb_testkit::stock::Clients;
pub use zklb_testkit::stock::tonic_client::{call, channel, run};

/// The first argument that makes the benchmark's binary this client.
pub const ROLE: &str = "tonic-client";

/// Channels that make unary calls, and always have a streaming call open.
pub fn mixed(port: u16, count: u32) -> Clients {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg(ROLE);
    Clients::start(command, port, count, &["mixed"])
}
