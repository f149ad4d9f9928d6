//! The `client-runner` binary, as a test drives it.

use std::ops::Deref;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::system::process::{Process, binary};
use crate::wait::eventually_eq;

/// A `client-runner --sessions N --json` process.
pub struct Runner {
    sessions: u32,
    /// The process.
    pub process: Process,
}

impl Runner {
    /// Runs `command` with `sessions`.
    pub fn start(mut command: Command, sessions: u32) -> Self {
        let process = Process::spawn(command.args(["--json", "--sessions", &sessions.to_string()]));
        Self { sessions, process }
    }

    /// Starts a `client-runner` on a fixed list of servers.
    pub fn fixed(servers: &str, sessions: u32, flags: &str) -> Self {
        let mut command = binary("client-runner");
        command.args(["--servers", servers]).args(flags.split_whitespace());
        Self::start(command, sessions)
    }

    /// Waits until it has said that it holds all its sessions.
    pub async fn landed(&self) {
        self.prints(&format!("{0} of {0} sessions", self.sessions)).await;
    }

    /// The lines that it has printed for failovers.
    pub fn failovers(&self) -> Vec<String> {
        self.stdout().lines().filter(|line| line.starts_with("failover:")).map(Into::into).collect()
    }

    /// How many moves it has reported.
    pub fn moves(&self) -> usize {
        self.stdout().lines().filter(|line| line.starts_with("move:")).count()
    }

    /// Waits until it has reported `count` failovers.
    pub async fn fails_over(&self, count: usize) {
        eventually_eq("the failovers", count, async || self.failovers().len()).await;
    }

    /// Stops the process with SIGTERM, and returns its JSON summary.
    pub async fn finish(mut self) -> Value {
        self.signal(Signal::TERM);
        assert!(self.process.exit().await.success());
        serde_json::from_str(self.stdout().lines().last().unwrap()).unwrap()
    }

    /// Stops it, and checks that it sent requests and that all of them were answered.
    pub async fn finish_unharmed(self) -> Value {
        let summary = self.finish().await;
        assert!(summary["failed"] == 0 && summary["answered"] != 0, "{summary}");
        assert_eq!(summary["sent"], summary["answered"]);
        summary
    }
}

impl Deref for Runner {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
