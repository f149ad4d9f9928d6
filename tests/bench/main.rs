//! zklb beside its peers, on loopback. `scripts/bench` runs this; `docs/performance.md` explains it.

mod bare;
mod breaker;
mod counters;
mod effort;
mod failover;
mod fleet;
mod haproxy;
mod hop;
mod landing;
mod minimum;
mod nginx;
mod observed;
mod pick;
mod recipes;
mod relay;
mod requests;
mod restart;
mod scale;
mod sessions;
mod table;
mod tls;
mod views;

use std::env;
use std::process::Command;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use zklb_testkit::{Mood, Signal};

use crate::table::Table;

/// Measures zklb beside its peers, in turns, on loopback.
#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
struct Flags {
    /// The default is all of them
    cases: Vec<Case>,
    /// Fewer and shorter rounds, so that each case takes under a minute
    #[arg(long)]
    quick: bool,
    /// Print a line of JSON for each case, in place of a table
    #[arg(long)]
    json: bool,
    /// Set once the case has its namespace.
    #[arg(long, hide = true)]
    alone: bool,
    /// Cargo adds it.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    Requests,
    Sessions,
    Tls,
    Landing,
    Restart,
    Kill,
    Freeze,
    Failing,
    Slow,
    Observed,
    RelaySmall,
    RelayBulk,
    RelayNew,
    RelayIdle,
    Locks,
    #[value(name = "locks-1")]
    LocksOnOneNode,
    FleetSessions,
    FleetServers,
    FleetClients,
    Counters,
    Views,
    Pick,
    Scale,
}

impl Case {
    fn name(self) -> String {
        self.to_possible_value().unwrap().get_name().into()
    }

    async fn run(self) -> Table {
        match self {
            Self::Requests => requests::run().await,
            Self::Sessions => sessions::run().await,
            Self::Tls => tls::run().await,
            Self::Landing => landing::run().await,
            Self::Restart => restart::run().await,
            Self::Kill => failover::run(Signal::KILL).await,
            Self::Freeze => failover::run(Signal::STOP).await,
            Self::Failing => breaker::run(Mood::Failing).await,
            Self::Slow => breaker::run(Mood::Slow(Duration::from_secs(1))).await,
            Self::Observed => observed::run().await,
            Self::RelaySmall => relay::small().await,
            Self::RelayBulk => relay::bulk().await,
            Self::RelayNew => relay::new().await,
            Self::RelayIdle => relay::idle().await,
            Self::Locks => recipes::run(3).await,
            Self::LocksOnOneNode => recipes::run(1).await,
            Self::FleetSessions => fleet::sessions().await,
            Self::FleetServers => fleet::servers().await,
            Self::FleetClients => fleet::clients().await,
            Self::Counters => counters::run().await,
            Self::Views => views::run().await,
            Self::Pick => pick::run(),
            Self::Scale => scale::run().await,
        }
    }
}

#[tokio::main]
async fn main() {
    match &Vec::from_iter(env::args().skip(1))[..] {
        [role, _, port] if role == bare::ROLE => bare::serve(port.parse().unwrap()).await,
        [role, zk, service, count] if role == minimum::ROLE => {
            minimum::hold(zk, service, count.parse().unwrap()).await
        }
        _ => {}
    }
    let flags = Flags::parse();
    effort::set_quick(flags.quick);
    for case in if flags.cases.is_empty() { Case::value_variants() } else { &flags.cases } {
        if !flags.alone {
            run_alone(*case, &flags);
        } else if flags.json {
            println!("{}", case.run().await.to_json(&case.name()));
        } else {
            println!("{}: {}", case.name(), case.run().await);
        }
    }
}

/// Gives the case a network namespace of its own. The host's firewall would add to every packet's cost, and its
/// table of connections would overflow.
fn run_alone(case: Case, flags: &Flags) {
    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--map-root-user", "sh", "-c"]);
    unshare.args([r#"/sbin/ip link set lo up && exec "$@""#, "sh"]);
    unshare.arg(env::current_exe().unwrap()).args([&case.name(), "--alone"]);
    unshare.args(flags.quick.then_some("--quick")).args(flags.json.then_some("--json"));
    assert!(unshare.status().unwrap().success(), "the case {} failed", case.name());
}
