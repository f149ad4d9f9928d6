//! `zklb lock`: flock(1) across machines.

use std::ffi::OsString;

use clap::builder::BoolishValueParser;
use zklb_lock::{Error, Guard};

use crate::config::sources::Sources;
use crate::tool::wrapper::{self, ContenderFlags};

#[derive(Debug, clap::Args)]
#[command(after_help = wrapper::STATUSES)]
pub(crate) struct Flags {
    #[command(flatten)]
    sources: Sources,

    /// The lock's path in ZooKeeper, such as /locks/backup
    path: String,

    /// Share the lock with other --shared holders
    #[arg(long, env = "ZKLB_SHARED", value_parser = BoolishValueParser::new())]
    shared: bool,

    /// Lock as a writer of Curator's read-write lock, rather than as its mutex
    #[arg(long, env = "ZKLB_WRITE", value_parser = BoolishValueParser::new())]
    write: bool,

    /// The command and its arguments. It finds the fencing token in ZKLB_FENCING_TOKEN
    #[arg(trailing_var_arg = true, required = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    contender: ContenderFlags,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    let mode = flags.sources.either("shared", "write")?;
    let shared = flags.shared && mode == Some("shared");
    let write = flags.write && mode == Some("write");
    let locks = flags.contender.locks()?;
    let path = &flags.path;
    let acquire = async {
        let mutex = locks.mutex(path)?;
        let rwlock = locks.rwlock(path)?;
        Ok::<Option<Guard>, Error>(match flags.contender.timeout {
            None if shared => Some(rwlock.read().await?),
            None if write => Some(rwlock.write().await?),
            None => Some(mutex.lock().await?),
            Some(timeout) if shared => rwlock.read_timeout(timeout).await?,
            Some(timeout) if write => rwlock.write_timeout(timeout).await?,
            Some(timeout) => mutex.lock_timeout(timeout).await?,
        })
    };
    wrapper::run(&locks, ("the lock", path), acquire, |guard| guard, &flags.command).await
}
