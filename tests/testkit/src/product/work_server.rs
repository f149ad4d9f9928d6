//! The `work-server` binary, as a test drives it.

use std::ops::{Deref, DerefMut};
use std::process::Command;

use zklb_client::Address;
use zklb_localzk::free_port;

use crate::doubles::peer::true_count;
use crate::system::process::{Process, binary};
use crate::wait::eventually_eq;

/// A server process.
pub struct WorkServer {
    /// Its port on loopback.
    pub port: u16,
    /// The process.
    pub process: Process,
}

impl WorkServer {
    /// Runs `command` on `port`, and waits until it listens.
    pub async fn start(mut command: Command, port: u16) -> Self {
        let process = Process::spawn(command.args(["--port", &port.to_string()]));
        process.logs("listening on").await;
        Self { port, process }
    }

    /// Starts a `work-server` whose ZooKeeper does not exist.
    pub async fn unregistered(flags: &str) -> Self {
        Self::unregistered_on(free_port().unwrap(), flags).await
    }

    /// Starts a `work-server` on `port` whose ZooKeeper does not exist.
    pub async fn unregistered_on(port: u16, flags: &str) -> Self {
        Self::start(Self::unregistered_command(flags), port).await
    }

    /// The command for a `work-server` whose ZooKeeper does not exist, without its `--port`.
    pub fn unregistered_command(flags: &str) -> Command {
        let mut command = binary("work-server");
        command.args(flags.split_whitespace());
        command.args(["--zk", &format!("127.0.0.1:{}", free_port().unwrap())]);
        command
    }

    /// Where it listens.
    pub fn address(&self) -> Address {
        format!("127.0.0.1:{}", self.port).parse().unwrap()
    }

    /// The number of sessions, as the server itself counts them.
    pub async fn count(&self) -> u32 {
        true_count(self.port).await
    }

    /// Waits until the server counts exactly `count` sessions.
    pub async fn holds(&self, count: u32) {
        eventually_eq("a server's count", count, async || self.count().await).await;
    }
}

impl Deref for WorkServer {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for WorkServer {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
