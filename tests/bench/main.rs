//! zklb beside its peers, on loopback or with delay. `scripts/bench` runs this; `docs/internals/benchmarks.md` explains
//! it.

mod agent;
mod bare;
mod breaker;
mod buffers;
mod commands;
mod counters;
mod databases;
mod effort;
mod failover;
mod fleet;
mod haproxy;
mod hop;
mod keys;
mod landing;
mod listener;
mod minimum;
mod network;
mod nginx;
mod observed;
mod pick;
mod protocols;
mod python;
mod recipes;
mod redialer;
mod relay;
mod requests;
mod restart;
mod scale;
mod sessions;
mod stop;
mod table;
mod tls;
mod upgrade;
mod views;
mod work;

use std::env;
use std::process::Command;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, ValueEnum};
use zklb_testkit::{Behaviour, Pki};

use crate::protocols::tonic_client;
use crate::table::Table;

/// Measures zklb beside its peers, in turns.
#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
struct Flags {
    /// The default is all of them, or with --rtt all that take it
    cases: Vec<Case>,
    /// Run each case with these round trips between clients and servers, such as 0.5ms,2ms; 0 is loopback
    #[arg(long, value_name = "TIME", value_delimiter = ',', value_parser = round_trip)]
    rtt: Vec<Duration>,
    /// Fewer and shorter rounds, so that each case takes under a minute
    #[arg(long)]
    quick: bool,
    /// Print a line of JSON for each case, in place of a table
    #[arg(long)]
    json: bool,
    /// Set for the second run of a case, which is inside its namespace.
    #[arg(long, hide = true)]
    alone: bool,
    /// Ignored. `cargo bench` adds this flag.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    Requests,
    Sessions,
    Tls,
    Landing,
    #[value(name = "landing-1")]
    LandingFromOne,
    Restart,
    Kill,
    KillOpening,
    KillSaturated,
    KillSmall,
    Freeze,
    Stop,
    Listener,
    ListenerTls,
    Failing,
    Slow,
    Observed,
    AgentCheck,
    Grpc,
    Websocket,
    Postgres,
    Redis,
    Switchover,
    WorkJoin,
    WorkSlow,
    WorkTraces,
    WorkCost,
    KeysRequests,
    KeysMove,
    KeysScale,
    RelaySmall,
    RelayBulk,
    RelayNew,
    RelayIdle,
    RelayProtocol,
    Drain,
    AccessLog,
    Upgrade,
    Agent,
    Locks,
    #[value(name = "locks-1")]
    LocksOnOneNode,
    Python,
    FleetSessions,
    FleetServers,
    FleetClients,
    FleetLarge,
    ClientMemory,
    Buffers,
    Counters,
    Commands,
    Views,
    Pick,
    Scale,
}

impl Case {
    fn name(self) -> String {
        self.to_possible_value().unwrap().get_name().into()
    }

    fn takes_delay(self) -> bool {
        use Case::*;
        matches!(
            self,
            Landing
                | LandingFromOne
                | Restart
                | Kill
                | KillOpening
                | KillSaturated
                | KillSmall
                | Freeze
                | Stop
                | Listener
                | ListenerTls
                | KeysMove
        )
    }

    async fn run(self) -> Table {
        match self {
            Self::Requests => requests::run().await,
            Self::Sessions => sessions::run().await,
            Self::Tls => tls::run().await,
            Self::Landing => landing::run(16, 8).await,
            Self::LandingFromOne => landing::run(1, 4).await,
            Self::Restart => restart::run().await,
            Self::Kill => failover::run(failover::KILL).await,
            Self::KillOpening => failover::run(failover::KILL_OPENING).await,
            Self::KillSaturated => failover::run(failover::KILL_SATURATED).await,
            Self::KillSmall => failover::run(failover::KILL_SMALL).await,
            Self::Freeze => failover::run(failover::FREEZE).await,
            Self::Stop => stop::run().await,
            Self::Listener => listener::run(None).await,
            Self::ListenerTls => listener::run(Some(&Pki::default())).await,
            Self::Failing => breaker::run(Behaviour::Failing).await,
            Self::Slow => breaker::run(Behaviour::Slow(Duration::from_secs(1))).await,
            Self::Observed => observed::run().await,
            Self::AgentCheck => observed::agent_check().await,
            Self::Grpc => protocols::grpc::run().await,
            Self::Websocket => protocols::websocket::run().await,
            Self::Postgres => databases::postgres::run().await,
            Self::Redis => databases::redis::run().await,
            Self::Switchover => databases::switchover::run().await,
            Self::WorkJoin => work::join().await,
            Self::WorkSlow => work::slow().await,
            Self::WorkTraces => work::traces(),
            Self::WorkCost => work::cost::run().await,
            Self::KeysRequests => keys::requests().await,
            Self::KeysMove => keys::moves().await,
            Self::KeysScale => keys::scale().await,
            Self::RelaySmall => relay::small().await,
            Self::RelayBulk => relay::bulk().await,
            Self::RelayNew => relay::new().await,
            Self::RelayIdle => relay::idle().await,
            Self::RelayProtocol => protocols::relay::run().await,
            Self::Drain => protocols::drain::run().await,
            Self::AccessLog => relay::access_log().await,
            Self::Upgrade => upgrade::run().await,
            Self::Agent => agent::run().await,
            Self::Locks => recipes::run(3).await,
            Self::LocksOnOneNode => recipes::run(1).await,
            Self::Python => python::run().await,
            Self::FleetSessions => fleet::sessions().await,
            Self::FleetServers => fleet::servers().await,
            Self::FleetClients => fleet::clients().await,
            Self::FleetLarge => fleet::large().await,
            Self::ClientMemory => fleet::memory().await,
            Self::Buffers => buffers::run().await,
            Self::Counters => counters::run().await,
            Self::Commands => commands::run().await,
            Self::Views => views::run().await,
            Self::Pick => pick::run(),
            Self::Scale => scale::run().await,
        }
    }
}

fn round_trip(text: &str) -> Result<Duration, &'static str> {
    let milliseconds = text.trim().trim_end_matches("ms").trim().parse::<f64>().ok();
    let milliseconds = milliseconds.filter(|it| (0.0..=500.0).contains(it));
    milliseconds.map(|it| Duration::from_secs_f64(it / 1e3)).ok_or("write a time from 0 to 500ms")
}

#[tokio::main]
async fn main() {
    let arguments = Vec::from_iter(env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [bare::ROLE, kind, "--port", port] => bare::serve(kind, port.parse().unwrap()).await,
        [keys::ROLE, ref server @ ..] => keys::serve(server).await,
        [landing::ROLE, ref client @ ..] => landing::client(client).await,
        [tonic_client::ROLE, port, count, calls] => {
            tonic_client::run(port.parse().unwrap(), count.parse().unwrap(), calls).await
        }
        _ => {}
    }
    let mut flags = Flags::parse();
    effort::set_quick(flags.quick);
    let is_delayed = flags.rtt.iter().any(|rtt| !rtt.is_zero());
    let fits = |case: &Case| case.takes_delay() || !is_delayed;
    if let Some(case) = flags.cases.iter().find(|case| !fits(case)) {
        let message = format!("the case {} runs on loopback only", case.name());
        Flags::command().error(ErrorKind::ArgumentConflict, message).exit();
    }
    if flags.cases.is_empty() {
        flags.cases = Case::value_variants().iter().copied().filter(fits).collect();
    }
    if flags.rtt.is_empty() {
        flags.rtt.push(Duration::ZERO);
    }
    for &case in &flags.cases {
        for &rtt in &flags.rtt {
            if flags.alone {
                run(case, rtt, flags.json).await
            } else {
                run_alone(case, rtt, &flags)
            }
        }
    }
}

async fn run(case: Case, rtt: Duration, json: bool) {
    let mut name = case.name();
    if !rtt.is_zero() {
        network::delay(rtt).await;
        name += &format!(" at {} ms", milliseconds(rtt));
    }
    let table = case.run().await;
    if json { println!("{}", table.to_json(&name)) } else { println!("{name}: {table}") }
}

/// Gives the case a network namespace of its own. The host's firewall would add to every packet's cost, and its
/// table of connections would overflow.
fn run_alone(case: Case, rtt: Duration, flags: &Flags) {
    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--map-root-user", "sh", "-c"]);
    unshare.args([r#"/sbin/ip link set lo up && exec "$@""#, "sh"]);
    unshare.arg(env::current_exe().unwrap()).args([&case.name(), "--alone"]);
    unshare.args(["--rtt", &milliseconds(rtt).to_string()]);
    unshare.args(flags.quick.then_some("--quick")).args(flags.json.then_some("--json"));
    assert!(unshare.status().unwrap().success(), "the case {} failed", case.name());
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
