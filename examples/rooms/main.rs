//! Rooms that each have one owner, and a shared document that moves with them. `docs/guides/keys.md` is the guide.
//!
//! ```text
//! cargo run --bin rooms -- --zk 127.0.0.1:2181 --data DIR
//! ```
//!
//! The pattern is in `server.rs`, `log.rs` and `bot.rs`, and `run.rs` injects the faults. Each bot writes every edit that
//! it sees to `DIR/bot-N.jsonl`.
//!
//! The log is a SQLite file, which serves only one machine. It would stay locked if a server were frozen in a write, so
//! the run freezes one just before a write. Use a database server, with a limit on idle transactions.

mod bot;
#[path = "../database.rs"]
mod database;
mod log;
mod protocol;
mod run;
mod server;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use zklb_client::Service;

/// Runs 60 bots in 12 rooms through a join, a rolling restart, a kill and a frozen server, and audits what they saw.
#[derive(Parser)]
#[command(name = "rooms")]
struct Flags {
    /// The ZooKeeper ensemble
    #[arg(long, env = "ZKLB_ZK", value_name = "HOSTS", default_value = "127.0.0.1:2181")]
    zk: String,
    /// The folder for the log and the bots' files; a later run goes on with the same rooms
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Be one of the servers that the run starts
    #[arg(long, hide = true)]
    serve: bool,
}

impl Flags {
    /// Its name depends on the data folder, so that other runs stay apart. Its session timeout is how long a dead owner
    /// is waited for.
    fn service(&self) -> anyhow::Result<Service> {
        let id = BuildHasherDefault::<DefaultHasher>::new().hash_one(self.data.canonicalize()?);
        let service = Service::new(&self.zk, &format!("rooms-{:08x}", id as u32))?;
        Ok(service.session_timeout(Duration::from_secs(4)))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    if !flags.serve {
        return run::all(&flags).await;
    }
    // No server outlives the run, however that ends.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    server::serve(flags.service()?, log::Log::open(&flags.data)?).await
}
