//! Stands for election under a name, and prints who leads. Start several, and stop the leader.
//!
//! ```text
//! cargo run --bin election -- NAME
//! ```

use std::env;

use anyhow::Context;
use zklb_election::{Election, Locks};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let name = env::args().nth(1).context("usage: election NAME")?;
    let locks = Locks::new(&env::var("ZKLB_ZK").unwrap_or("127.0.0.1:2181".into()))?;
    let election = Election::new(&locks, "/examples/election")?;
    let outcome = tokio::select! {
        outcome = campaign(&election, &name) => outcome,
        outcome = report(&election) => outcome,
        outcome = tokio::signal::ctrl_c() => outcome.map_err(Into::into),
    };
    locks.close().await;
    outcome
}

async fn campaign(election: &Election, name: &str) -> anyhow::Result<()> {
    loop {
        let leadership = election.campaign(name).await?;
        println!("I lead, in term {}", leadership.term());
        leadership.lost().await;
        println!("I no longer lead");
    }
}

async fn report(election: &Election) -> anyhow::Result<()> {
    let mut leaders = election.observer().leaders();
    loop {
        if let Some(leader) = leaders.recv().await? {
            println!("the leader is {:?}", String::from_utf8_lossy(&leader.value));
        }
    }
}
