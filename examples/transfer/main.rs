//! Money moved between two banks by try, confirm and cancel, while the banks and the coordinators are killed at every
//! step. `docs/guides/transactions.md` is the guide.
//!
//! ```text
//! cargo run --bin transfer -- --zk 127.0.0.1:2181 --data DIR
//! ```
//!
//! The pattern is in `bank.rs`, `coordinator.rs` and `journal.rs`. The rest runs the processes and injects faults. It
//! kills each bank before and after it commits each of the three calls. It kills two coordinators and pauses one, each
//! with a transfer held at every step. The paused one resumes once its successor has finished its work.
//!
//! The example leaves out what is not part of the pattern. The journal is a SQLite file, which serves only one machine,
//! and which stays locked if a process is paused in a write. Use a database server, with a limit on idle transactions.
//! No row is ever deleted: keep a cancelled one for longer than any try can be delayed. After ZooKeeper is restored
//! from a copy, terms can go back, and the journal's term must then be reset by hand.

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
    /// The role of a process that the run starts: a bank's name, or "coordinator"
    #[arg(long, hide = true)]
    role: Option<String>,
}

impl Flags {
    /// The one ZooKeeper session of a process's clients and its election. Its timeout is how long a dead leader is
    /// waited for.
    fn zookeeper(&self) -> anyhow::Result<Config> {
        Ok(Config::new(self.zk.parse()?).session_timeout(Duration::from_secs(2)).shared())
    }

    /// The znode under which this run's processes register. It depends on the data folder, so that other runs stay
    /// apart.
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
    // A paused process cannot notice the end of its stdin, so the kernel is asked to kill it when its parent dies.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let work = async {
        match Bank::BOTH.into_iter().find(|bank| bank.name() == role) {
            Some(bank) => bank::serve(bank, flags.service(&zk, bank)?, &flags.data).await,
            None => coordinator::campaign(&flags, zk).await,
        }
    };
    // The end of stdin tells that the run is gone, however it has ended.
    let outcome = tokio::select! {
        outcome = work => outcome,
        _ = async { stdin().read_u8().await } => Ok(()),
    };
    // Returning would wait for the read of stdin, which cannot be cancelled.
    std::process::exit(outcome.inspect_err(|error| eprintln!("{role}: {error:#}")).is_err().into())
}
