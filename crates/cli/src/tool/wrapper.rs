//! Runs a command only while a lock or a leadership is held, as flock(1) and timeout(1) would.
//!
//! Three processes take part. The *wrapper* is `zklb lock` or `zklb elect` itself, and holds the lock. Its child is the
//! *watchdog*, whose child is the command. The wrapper keeps extending the watchdog's deadline, so the command is killed
//! before the lock can pass on, even if the wrapper is killed or stopped.

mod channel;
mod environment;
mod exec;
mod job;
mod signals;
mod supervision;
mod watchdog;

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, anyhow};
use rustix::process::Signal;
use tokio::time::timeout;
use zklb_lock::{Error, Guard, Locks, Naming};

pub(crate) use self::environment::withhold_secrets;
pub(crate) use self::exec::{EXEC, Exec};
use self::signals::{Signals, act_by_default};
use self::supervision::{Ending, supervise};
pub(crate) use self::watchdog::{WATCHDOG, Watchdog};
use crate::config::values::time_in;
use crate::config::zookeeper::ZooKeeperConfig;
use crate::process::exit::Status;

pub(crate) const STATUSES: &str = "The exit status is the command's, or 128 plus the signal that \
    ended it; 123 if the lock was lost, 124 after --timeout, 125 if zklb failed, 126 if the command \
    cannot be run, and 127 if it is not found.";
const LOST: Status = Status(123);
const TIMED_OUT: Status = Status(124);
const FAILED: Status = Status(125);

/// How long the message about a timeout waits for the names of the holders.
const NAME_WITHIN: Duration = Duration::from_secs(1);
/// The most holders that this message names.
const MAX_NAMED: usize = 3;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Waiting in line")]
pub(crate) struct ContenderFlags {
    /// Give up after waiting this long for others; 0 does not wait [default: no limit]
    #[arg(long, env = "ZKLB_LOCK_TIMEOUT", value_name = "TIME")]
    #[arg(value_parser = time_in(Duration::ZERO..=Duration::from_hours(24 * 8766)))]
    pub(crate) timeout: Option<Duration>,

    /// The name that other contenders see [default: hostname:pid]
    #[arg(long, env = "ZKLB_ID")]
    id: Option<String>,

    /// The library whose recipes share the path
    #[arg(long, env = "ZKLB_NAMING", default_value = "curator", ignore_case = true)]
    naming: Library,

    #[command(flatten)]
    pub(crate) zookeeper: ZooKeeperConfig,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Library {
    Curator,
    Kazoo,
}

impl ContenderFlags {
    pub(crate) fn locks(&self) -> anyhow::Result<Locks> {
        let config = self.zookeeper.load().map_err(|error| with_own_status(error.into()))?;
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

/// Returns ", held by ..." for the holders of `path`, or nothing if none can be found quickly.
pub(crate) async fn held_by(locks: &Locks, path: &str) -> String {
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
        let cause = match supervise(command, guard(&hold), &mut signals).await? {
            Ending::Exited(status) => return Ok(status),
            Ending::Lost => format!("lost {what} {path:?}, so the command was stopped"),
            Ending::Conflict(error) => {
                format!("lost {what} {path:?}, so the command was stopped: {error}")
            }
            Ending::WatchdogDied => "zklb's watchdog has died, so the command was stopped".into(),
        };
        Err(anyhow!(cause).context(LOST))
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
        Err(error) => Err(with_own_status(error)),
    }
}

/// Gives a failure of zklb itself the status 125, so that it is not taken for the command's.
fn with_own_status(error: anyhow::Error) -> anyhow::Error {
    if error.is::<Status>() { error } else { error.context(FAILED) }
}
