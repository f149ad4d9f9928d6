//! A command and every process that it starts.
//!
//! The command stays in our process group, so the terminal and job control work as if we were not
//! there. On Linux we adopt its orphans instead, which also catches those that leave the group.

use std::io;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, getpgid, getpid, kill_process, wait};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::timeout;
use zklb_net::Backoff;

use crate::process::exit::Status;
use crate::process::tree::descendants;

/// How soon to look again for processes that were forked while their parents were being killed.
const SWEEP_PAUSES: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));

pub(super) struct Job {
    command: Pid,
    status: Option<Status>,
    exits: unix::Signal,
    /// Children that we had before the command, such as a shell's `> >(gzip)`. They are left alone.
    inherited: Vec<Pid>,
}

impl Job {
    pub(super) fn start(mut command: Command) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(getpid()))?;
        let exits = unix::signal(SignalKind::child())?;
        let has_children = wait(WaitOptions::NOHANG).is_ok();
        let inherited = if has_children { descendants(getpid(), &[]) } else { Vec::new() };
        let command = Pid::from_child(&command.spawn()?);
        Ok(Self { command, status: None, exits, inherited })
    }

    /// Reaps whatever has exited. True when no process is left.
    pub(super) fn is_over(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.command => {
                    let by_signal = status.terminating_signal().map(|signal| 128 + signal);
                    self.status = status.exit_status().or(by_signal).map(|code| Status(code as u8));
                }
                Ok(Some((other, _))) => self.inherited.retain(|pid| *pid != other),
                Ok(None) if self.inherited.is_empty() || self.status.is_none() => return false,
                Ok(None) => return descendants(getpid(), &self.inherited).is_empty(),
                Err(_no_children) => return true,
            }
        }
    }

    /// The command's status, once [`Self::is_over`] has reaped it.
    pub(super) fn status(&self) -> Option<Status> {
        self.status
    }

    /// Waits until a child may have exited. Safe to cancel.
    pub(super) async fn any_exit(&mut self) {
        self.exits.recv().await;
    }

    /// Waits until no process is left. Safe to cancel.
    pub(super) async fn over(&mut self) {
        while !self.is_over() {
            self.any_exit().await;
        }
    }

    /// Whether what the terminal sends to the process group `group` reaches the command too.
    pub(super) fn is_in_group(&self, group: Pid) -> bool {
        getpgid(Some(self.command)) == Ok(group)
    }

    pub(super) fn signal_command(&self, signal: Signal) {
        // Until we reap it, its id cannot pass to another process.
        if self.status.is_none() {
            let _ = kill_process(self.command, signal);
        }
    }

    pub(super) fn signal_all(&self, signal: Signal) {
        for process in descendants(getpid(), &self.inherited) {
            let _ = kill_process(process, signal);
        }
    }

    /// Returns only when every process is dead, so one that we may not kill keeps the lock held.
    pub(super) async fn kill(&mut self) {
        let mut backoff = SWEEP_PAUSES;
        while !self.is_over() {
            self.signal_all(Signal::KILL);
            let _ = timeout(backoff.next_exact(), self.over()).await;
        }
    }
}
