//! Runs a command only while a guard is held, as flock(1) and timeout(1) would.

mod exec;
mod job;
mod signals;
mod watchdog;

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, anyhow};
use rustix::process::Signal;
use tokio::time::{sleep, timeout};
use zklb_lock::{Error, Guard, Locks, Naming};
use zklb_log::warn;

pub(crate) use self::exec::{EXEC, Exec};
use self::job::Job;
use self::signals::{Signals, act_by_default};
pub(crate) use self::watchdog::{WATCHDOG, watch};
use crate::flags::time_in;
use crate::flags::zookeeper::ZooKeeperFlags;
use crate::process::launch::Status;

pub(crate) const STATUSES: &str = "The exit status is the command's, or 128 plus the signal that \
    ended it; 123 if the hold was lost, 124 after --timeout, 125 if zklb failed, 126 if the command \
    cannot be run, and 127 if it is not found.";
const LOST: Status = Status(123);
const TIMED_OUT: Status = Status(124);
const FAILED: Status = Status(125);

/// Time for a program that handles Ctrl-Z itself to put the terminal in order.
const SUSPEND_GRACE: Duration = Duration::from_millis(100);
/// How long what the command leaves running gets between SIGTERM and SIGKILL.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
/// After a timeout, ZooKeeper gets this long to name the holders, and the message names so many of them.
const NAME_WITHIN: Duration = Duration::from_secs(1);
const MAX_NAMED: usize = 3;

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct ContenderFlags {
    /// Give up after waiting this long for others; 0 does not wait [default: no limit]
    #[arg(long, env = "ZKLB_LOCK_TIMEOUT", value_name = "TIME")]
    #[arg(value_parser = time_in(Duration::ZERO..=Duration::from_hours(24 * 8766)))]
    pub(crate) timeout: Option<Duration>,

    /// What others see of us in ZooKeeper [default: hostname:pid]
    #[arg(long, env = "ZKLB_ID")]
    id: Option<String>,

    /// Whose recipes to share the path with
    #[arg(long, env = "ZKLB_NAMING", default_value = "curator", ignore_case = true)]
    naming: Library,

    #[command(flatten)]
    pub(crate) zookeeper: ZooKeeperFlags,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Library {
    Curator,
    Kazoo,
}

impl ContenderFlags {
    pub(crate) fn locks(&self) -> anyhow::Result<Locks> {
        let config = self.zookeeper.config().map_err(as_ours)?;
        let locks = Locks::open(config).with_naming(match self.naming {
            Library::Curator => Naming::Curator,
            Library::Kazoo => Naming::Kazoo,
        });
        Ok(match &self.id {
            Some(id) => locks.with_id(id),
            None => locks,
        })
    }
}

/// The end of a sentence about `path`, which is empty if no holder can be found at once.
async fn held_by(locks: &Locks, path: &str) -> String {
    let holders = timeout(NAME_WITHIN, locks.holders(path))
        .await
        .ok()
        .and_then(Result::ok)
        .unwrap_or_default();
    let named = Vec::from_iter(holders.iter().take(MAX_NAMED).map(ToString::to_string)).join(", ");
    match holders.len() {
        0 => String::new(),
        1..=MAX_NAMED => format!(", held by {named}"),
        all => format!(", held by {named} and {} more", all - MAX_NAMED),
    }
}

/// Runs `command` while holding `what` at `path`, which `acquire` gets from `locks`.
pub(crate) async fn run<Hold>(
    locks: &Locks,
    (what, path): (&str, &str),
    acquire: impl Future<Output = Result<Option<Hold>, Error>>,
    guard: impl Fn(&Hold) -> &Guard,
    command: &[OsString],
) -> anyhow::Result<()> {
    let mut signals = Signals::catch().context(FAILED)?;
    let outcome = async {
        let hold = tokio::select! {
            hold = acquire => hold?,
            signal = signals.fatal() => return Ok(Status(128 + signal.as_raw() as u8)),
        };
        let Some(hold) = hold else {
            let holders = held_by(locks, path).await;
            return Err(
                anyhow!("timed out waiting for {what} {path:?}{holders}").context(TIMED_OUT)
            );
        };
        let status = supervise(command, guard(&hold), &mut signals).await?;
        status.ok_or_else(|| {
            anyhow!("lost {what} {path:?}, so the command was stopped").context(LOST)
        })
    };
    let outcome = outcome.await;
    locks.close().await;
    // A shell ends its loop or script at Ctrl-C only if its child dies of the signal.
    if signals.interrupted && matches!(outcome, Ok(Status(130))) {
        act_by_default(Signal::INT);
    }
    match outcome {
        Ok(Status(0)) => Ok(()),
        Ok(status) => Err(anyhow::Error::msg(status)),
        Err(error) => Err(as_ours(error)),
    }
}

/// Gives a failure of zklb's own a status that the command's cannot be taken for.
fn as_ours(error: anyhow::Error) -> anyhow::Error {
    if error.is::<Status>() { error } else { error.context(FAILED) }
}

/// The command's status, or `None` if the guard was lost first. Either way, no process of the
/// command is left when this returns.
async fn supervise(
    command: &[OsString],
    guard: &Guard,
    signals: &mut Signals,
) -> anyhow::Result<Option<Status>> {
    if !guard.is_held() {
        return Ok(None);
    }
    let mut job = Job::start(command, guard.token())?;
    let status = loop {
        tokio::select! {
            biased;
            () = guard.lost() => break None,
            status = job.command_status() => break Some(status),
            signal = signals.next() => match signal.number {
                Signal::TSTP => suspend(&job, guard).await,
                _ if signal.from_terminal && job.shares_our_group() => {}
                other => job.signal_command(other),
            },
        }
    };
    if !job.is_over() {
        if status.is_some() {
            warn!("the command has left processes running; stopping them before the release");
        }
        job.signal_all(Signal::TERM);
        let out_of_time = async {
            let _ = timeout(LEFTOVER_GRACE, guard.lost()).await;
            if !guard.is_held() {
                sleep(guard.margin() / 2).await;
            }
        };
        tokio::select! {
            () = job.over() => {}
            () = out_of_time => job.kill().await,
        }
    }
    Ok(status)
}

/// Ctrl-Z. Our lease lapses while we are stopped, so nothing of the command may run on, not even what
/// the terminal does not reach. Returns once we are continued.
async fn suspend(job: &Job, guard: &Guard) {
    let _ = timeout(SUSPEND_GRACE, guard.lost()).await;
    job.signal_all(Signal::STOP);
    act_by_default(Signal::TSTP);
    if guard.is_held() {
        job.signal_all(Signal::CONT);
    }
}
