//! A command and every process that it starts.
//!
//! The command stays in our process group, so the terminal and job control work as if we were not
//! there. On Linux we adopt its orphans instead, which also catches those that leave the group.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::timeout;

use super::Tether;
use crate::launch::Status;

/// How soon to look again for processes that were forked while their parents were being killed.
const SWEEP_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Job {
    command: Pid,
    status: Option<Status>,
    exits: unix::Signal,
}

impl Job {
    pub(super) fn start(command: &[OsString], token: u64) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(getpid()))?;
        let exits = unix::signal(SignalKind::child())?;
        let child =
            Tether::command(command)?.env("ZKLB_FENCING_TOKEN", token.to_string()).spawn()?;
        Ok(Self { command: Pid::from_child(&child), status: None, exits })
    }

    /// Reaps whatever has exited. True when no process is left.
    pub(super) fn is_over(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.command => {
                    let by_signal = status.terminating_signal().map(|signal| 128 + signal);
                    self.status = status.exit_status().or(by_signal).map(|code| Status(code as u8));
                }
                Ok(Some(_orphan)) => {}
                Ok(None) => return false,
                Err(_no_children) => return true,
            }
        }
    }

    /// Waits for the command itself. Safe to cancel.
    pub(super) async fn command_status(&mut self) -> Status {
        loop {
            self.is_over();
            if let Some(status) = self.status {
                return status;
            }
            self.exits.recv().await;
        }
    }

    /// Waits until no process is left. Safe to cancel.
    pub(super) async fn over(&mut self) {
        while !self.is_over() {
            self.exits.recv().await;
        }
    }

    pub(super) fn signal_command(&self, signal: Signal) {
        // Until we reap it, its id cannot pass to another process.
        if self.status.is_none() {
            let _ = kill_process(self.command, signal);
        }
    }

    pub(super) fn signal_all(&self, signal: Signal) {
        for process in descendants() {
            let _ = kill_process(process, signal);
        }
    }

    /// Returns only when every process is dead, so one that we may not kill keeps the lock held.
    pub(super) async fn kill(&mut self) {
        let mut pause = SWEEP_PAUSE;
        while !self.is_over() {
            self.signal_all(Signal::KILL);
            let _ = timeout(pause, self.over()).await;
            pause = Duration::from_secs(1).min(pause * 2);
        }
    }
}

/// Parents come before their children.
fn descendants() -> Vec<Pid> {
    let mut system = System::new();
    system.refresh_processes_specifics(
        ProcessesToUpdate::All,
        false,
        ProcessRefreshKind::nothing().without_tasks(),
    );
    let mut family = vec![sysinfo::Pid::from_u32(getpid().as_raw_pid() as u32)];
    let mut next = 0;
    while let Some(&parent) = family.get(next) {
        let children =
            system.processes().values().filter(|process| process.parent() == Some(parent));
        family.extend(children.map(sysinfo::Process::pid));
        next += 1;
    }
    family[1..].iter().filter_map(|pid| Pid::from_raw(pid.as_u32() as i32)).collect()
}
