//! The process between a wrapper and its command. It kills the command, and all that the command has started, when the
//! wrapper dies or stops extending their deadline. The kernel's parent-death signal would reach only the command itself, and
//! not even that once it has changed its user.
//!
//! Both processes adopt orphans, so whichever of the two is killed, the other finds everything.

use std::ffi::OsString;
use std::time::Duration;

use rustix::process::{Signal, getpgrp, setsid};
use tokio::time::sleep;
use zklb_net::sys::uptime;

use super::channel::{self, Instruction, Report};
use super::exec::Exec;
use super::job::Job;
use super::signals::Signals;
use crate::process::exit::Status;

/// The name of the hidden subcommand that runs a watchdog.
pub(crate) const WATCHDOG: &str = "internal-watchdog";

/// Timers stand still while the machine is suspended, so the uptime is read at least this often.
const CLOCK_CHECK: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub(crate) struct Watchdog {
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Watchdog {
    /// Returns when no process of the command is left.
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let mut signals = Signals::catch()?;
        let (reports, mut instructions, stdin) = channel::accept()?;
        let mut deadline = match instructions.receive().await {
            Some(Instruction::RunUntil(deadline)) if uptime() < deadline => deadline,
            _ => {
                reports.send(&Report::Expired);
                return Ok(());
            }
        };
        let mut command = Exec::command(&self.command)?;
        command.stdin(stdin);
        let mut job = Job::start(command)?;
        // The command stays in the wrapper's process group. We leave it, to survive a SIGKILL of that group.
        let wrappers_group = getpgrp();
        let _ = setsid();

        let mut has_exited = false;
        loop {
            tokio::select! {
                biased;
                instruction = instructions.receive() => match instruction {
                    None => break,
                    Some(Instruction::RunUntil(later)) => deadline = later,
                    Some(Instruction::Forward { from_terminal: true, .. }) if job.is_in_group(wrappers_group) => {}
                    Some(Instruction::Forward { signal, .. }) => {
                        Signal::from_named_raw(signal).inspect(|it| job.signal_command(*it));
                    }
                    Some(Instruction::SignalAll(signal)) => {
                        Signal::from_named_raw(signal).inspect(|it| job.signal_all(*it));
                    }
                },
                () = until(deadline) => {
                    reports.send(&Report::Expired);
                    break;
                }
                () = job.any_exit() => {
                    let has_leftovers = !job.is_over();
                    if let Some(Status(status)) = job.status().filter(|_| !has_exited) {
                        has_exited = true;
                        reports.send(&Report::Exited { status, has_leftovers });
                    }
                    if !has_leftovers {
                        break;
                    }
                }
                signal = signals.next() => job.signal_command(signal.number),
            }
        }
        job.kill().await;
        Ok(())
    }
}

async fn until(deadline: Duration) {
    while let Some(left) = deadline.checked_sub(uptime()) {
        sleep(left.min(CLOCK_CHECK)).await;
    }
}
