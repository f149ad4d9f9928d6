//! Money moved between two banks by try, confirm and cancel, while the banks and the coordinators are killed at every
//! step. `docs/guides/transactions.md` is the guide.
//!
//! ```text
//! cargo run --bin transfer -- --zk 127.0.0.1:2181 --data DIR
//! ```
//!
//! The pattern is in `bank.rs`, `coordinator.rs` and `journal.rs`. The rest runs the processes and breaks them.

mod bank;
mod coordinator;
#[path = "../database.rs"]
mod database;
mod faults;
mod journal;
mod run;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use tokio::io::{AsyncReadExt, stdin};
use zklb_client::{Config, Service};

use crate::bank::Bank;

/// Makes 1,000 transfers between two banks under faults, and audits the books.
#[derive(Parser)]
#[command(name = "transfer")]
struct Flags {
    /// The ZooKeeper ensemble
    #[arg(long, env = "ZKLB_ZK", value_name = "HOSTS", default_value = "127.0.0.1:2181")]
    zk: String,
    /// The folder for the databases; a later run goes on with the same accounts
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// What one of the run's own processes is: a bank's name, or "coordinator"
    #[arg(long, hide = true)]
    role: Option<String>,
}

impl Flags {
    /// A process's clients and its election share one session. Its timeout is how long a dead leader is waited for.
    fn zookeeper(&self) -> anyhow::Result<Config> {
        Ok(Config::new(self.zk.parse()?).session_timeout(Duration::from_secs(2)).shared())
    }

    /// The znode under which this folder's processes meet, apart from those of other runs.
    fn home(&self) -> anyhow::Result<String> {
        let id = BuildHasherDefault::<DefaultHasher>::new().hash_one(self.data.canonicalize()?);
        Ok(format!("/examples/transfer/{id:016x}"))
    }

    fn service(&self, zk: &Config, bank: Bank) -> anyhow::Result<Service> {
        Ok(Service::on(zk.clone(), bank.name())?.registry_path(self.home()?.parse()?))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    let zk = flags.zookeeper()?;
    let Some(role) = &flags.role else { return run::all(&flags).await };
    // A paused process cannot notice the end of its stdin.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let work = async {
        match Bank::BOTH.into_iter().find(|bank| bank.name() == role) {
            Some(bank) => bank::serve(bank, flags.service(&zk, bank)?, &flags.data).await,
            None => coordinator::stand(&flags, zk).await,
        }
    };
    // The end of stdin tells that the run is gone, however it has ended.
    let outcome = tokio::select! {
        outcome = work => outcome,
        _ = async { stdin().read_u8().await } => Ok(()),
    };
    // To return would wait for that read.
    std::process::exit(outcome.inspect_err(|error| eprintln!("{role}: {error:#}")).is_err().into())
}
