//! A command and every process that it starts.
//!
//! The command stays in our process group, so the terminal and job control work as if we were not
//! there. On Linux we adopt its orphans instead, which also catches those that leave the group.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, getpgid, getpgrp, getpid, kill_process, wait};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::timeout;
use zklb_log::info;

use super::Exec;
use super::watchdog::Watchdog;
use crate::process::launch::Status;

/// How soon to look again for processes that were forked while their parents were being killed.
const SWEEP_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Job {
    command: Pid,
    status: Option<Status>,
    exits: unix::Signal,
    /// Children that we had before the command, such as a shell's `> >(gzip)`. They are not its work.
    inherited: Vec<Pid>,
    /// It runs until the command itself has exited.
    watchdog: Option<Watchdog>,
}

impl Job {
    pub(super) fn start(command: &[OsString], token: u64) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(getpid()))?;
        let exits = unix::signal(SignalKind::child())?;
        let has_children = wait(WaitOptions::NOHANG).is_ok();
        let inherited = if has_children { descendants(&[]) } else { Vec::new() };
        let child = Exec::command(command)?.env("ZKLB_FENCING_TOKEN", token.to_string()).spawn()?;
        let command = Pid::from_child(&child);
        let watchdog = Watchdog::start(command).inspect_err(|error| {
            info!("the command may outlive a SIGKILL of zklb, which has no watchdog: {error}");
        });
        Ok(Self { command, status: None, exits, inherited, watchdog: watchdog.ok() })
    }

    /// Reaps whatever has exited. True when no process is left.
    pub(super) fn is_over(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.command => {
                    let by_signal = status.terminating_signal().map(|signal| 128 + signal);
                    self.status = status.exit_status().or(by_signal).map(|code| Status(code as u8));
                    if let Some(watchdog) = self.watchdog.take() {
                        watchdog.stop();
                    }
                }
                Ok(Some((other, _))) => {
                    self.inherited.retain(|pid| *pid != other);
                    self.watchdog.take_if(|watchdog| watchdog.pid() == other);
                }
                Ok(None) if self.inherited.is_empty() || self.status.is_none() => return false,
                Ok(None) => return descendants(&self.inherited).is_empty(),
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

    /// Whether what the terminal sends to us reaches the command too.
    pub(super) fn shares_our_group(&self) -> bool {
        getpgid(Some(self.command)) == Ok(getpgrp())
    }

    pub(super) fn signal_command(&self, signal: Signal) {
        // Until we reap it, its id cannot pass to another process.
        if self.status.is_none() {
            let _ = kill_process(self.command, signal);
        }
    }

    pub(super) fn signal_all(&self, signal: Signal) {
        let mut spared = self.inherited.clone();
        spared.extend(self.watchdog.as_ref().map(Watchdog::pid));
        for process in descendants(&spared) {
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

/// Ours, parents before their children, less those in `except` and theirs.
fn descendants(except: &[Pid]) -> Vec<Pid> {
    let mut system = System::new();
    system.refresh_processes_specifics(
        ProcessesToUpdate::All,
        false,
        ProcessRefreshKind::nothing().without_tasks(),
    );
    let pid = |pid: sysinfo::Pid| Pid::from_raw(pid.as_u32() as i32);
    let (mut family, mut next) = (vec![getpid()], 0);
    while let Some(&parent) = family.get(next) {
        let children = system
            .processes()
            .values()
            .filter(|process| process.parent().and_then(pid) == Some(parent));
        family.extend(
            children.filter_map(|child| pid(child.pid())).filter(|child| !except.contains(child)),
        );
        next += 1;
    }
    family.split_off(1)
}
