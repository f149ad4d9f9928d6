//! A wrapper's part while its command runs: passing signals on, extending the deadline, and ending the command.

use std::convert::Infallible;
use std::ffi::OsString;
use std::future::pending;
use std::time::Duration;

use rustix::process::Signal;
use tokio::time::{sleep, timeout};
use zklb_lock::{Error, Guard};
use zklb_log::warn;
use zklb_net::sys::uptime;

use super::channel::{self, Instruction, Receiver, Report, Sender};
use super::environment;
use super::exec::own_binary;
use super::job::Job;
use super::signals::{Caught, Signals, act_by_default};
use super::watchdog::WATCHDOG;
use crate::process::exit::Status;

/// Time for a program that handles Ctrl-Z itself to put the terminal in order.
const SUSPEND_GRACE: Duration = Duration::from_millis(100);
/// How long processes get between SIGTERM and SIGKILL while the guard is held.
const TERM_GRACE: Duration = Duration::from_secs(2);

/// Why a command is over.
pub(super) enum Ending {
    Exited(Status),
    /// The guard was lost first.
    Lost,
    /// A contender has come that does not wait for us, and so holds the path too.
    Conflict(Error),
    /// The watchdog has died, and the command could not be left to run without it.
    WatchdogDied,
}

/// Runs `command` under a watchdog. No process of the command is left when this returns.
pub(super) async fn supervise(
    command: &[OsString],
    guard: &Guard,
    signals: &mut Signals,
) -> anyhow::Result<Ending> {
    if !guard.is_held() {
        return Ok(Ending::Lost);
    }
    let (instructions, mut reports, socket) = channel::open()?;
    let mut watchdog = own_binary()?;
    watchdog.args([WATCHDOG, "--"]).args(command).stdin(socket);
    environment::prepare(&mut watchdog, guard.token())?;
    let mut job = Job::start(watchdog)?;

    let run = async {
        let ending = follow(&instructions, &mut reports, guard, signals).await;
        if !matches!(ending, Ending::WatchdogDied) {
            instructions.send(&Instruction::SignalAll(Signal::TERM.as_raw()));
            tokio::select! {
                () = job.over() => {}
                () = grace_expired(guard) => {}
            }
        }
        job.kill().await;
        ending
    };
    tokio::select! {
        // The watchdog's first instruction must be the deadline.
        biased;
        never = renew(&instructions, guard) => match never {},
        ending = run => Ok(ending),
    }
}

/// Keeps the watchdog's deadline a little ahead of the first moment at which a successor can start. If we are stopped,
/// the command is then dead in time.
async fn renew(instructions: &Sender, guard: &Guard) -> Infallible {
    loop {
        let now = uptime();
        let margin = guard.margin();
        let step = margin / 8;
        instructions.send(&Instruction::RunUntil(now + margin - step));
        if timeout(step, guard.lost()).await.is_ok() {
            return pending().await;
        }
    }
}

/// Passes signals on until the command has exited, or must be stopped.
async fn follow(
    instructions: &Sender,
    reports: &mut Receiver,
    guard: &Guard,
    signals: &mut Signals,
) -> Ending {
    let mut conflict = std::pin::pin!(guard.conflict());
    loop {
        tokio::select! {
            biased;
            () = guard.lost() => return Ending::Lost,
            error = &mut conflict => return Ending::Conflict(error),
            report = reports.receive() => return match report {
                Some(Report::Exited { status, has_leftovers }) => {
                    if has_leftovers {
                        warn!("the command has left processes running; stopping them before the release");
                    }
                    Ending::Exited(Status(status))
                }
                Some(Report::Expired) => Ending::Lost,
                None => Ending::WatchdogDied,
            },
            Caught { number, from_terminal } = signals.next() => match number {
                Signal::TSTP => suspend(instructions, guard).await,
                other => instructions.send(&Instruction::Forward { signal: other.as_raw(), from_terminal }),
            },
        }
    }
}

/// Completes when SIGKILL is due: after [`TERM_GRACE`], or sooner if the guard is lost.
async fn grace_expired(guard: &Guard) {
    let _ = timeout(TERM_GRACE, guard.lost()).await;
    if !guard.is_held() {
        sleep(guard.margin() / 2).await;
    }
}

/// Handles Ctrl-Z. Our lease lapses while we are stopped, so nothing of the command may run on, not even what
/// the terminal does not reach. Returns once we are continued.
async fn suspend(instructions: &Sender, guard: &Guard) {
    let _ = timeout(SUSPEND_GRACE, guard.lost()).await;
    instructions.send(&Instruction::SignalAll(Signal::STOP.as_raw()));
    act_by_default(Signal::TSTP);
    if guard.is_held() {
        instructions.send(&Instruction::SignalAll(Signal::CONT.as_raw()));
    }
}
