//! zklb beside its peers, on loopback. `scripts/bench` runs this; `docs/performance.md` explains it.

mod bare;
mod breaker;
mod counters;
mod failover;
mod haproxy;
mod hop;
mod landing;
mod memory;
mod observed;
mod recipes;
mod relay;
mod requests;
mod restart;
mod scale;
mod table;
mod views;

use std::process::ExitCode;
use std::time::Duration;

use failover::Fault;
use zklb_testkit::Mood;

const CASES: [&str; 19] = [
    "pick",
    "landing",
    "counters",
    "kill",
    "freeze",
    "restart",
    "failing",
    "slow",
    "views",
    "scale",
    "memory",
    "requests",
    "observed",
    "relay-small",
    "relay-bulk",
    "relay-new",
    "relay-idle",
    "recipes",
    "recipes-1",
];

#[tokio::main]
async fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let mut cases: Vec<_> = arguments.iter().map(String::as_str).collect();
    if let [bare::SERVE, "--port", port] = cases[..] {
        bare::serve(port.parse().unwrap()).await;
    }
    if let Some(unknown) = cases.iter().find(|case| !CASES.contains(case)) {
        eprintln!("there is no case {unknown:?}; the cases are {}", CASES.join(", "));
        return ExitCode::FAILURE;
    }
    if cases.is_empty() {
        cases.extend(CASES);
    }
    for case in cases {
        let table = match case {
            // `scripts/bench` has run it, under criterion.
            "pick" => continue,
            "landing" => landing::run().await,
            "counters" => counters::run().await,
            "kill" => failover::run(Fault::Kill).await,
            "freeze" => failover::run(Fault::Freeze).await,
            "restart" => restart::run().await,
            "failing" => breaker::run(Mood::Failing).await,
            "slow" => breaker::run(Mood::Slow(Duration::from_secs(1))).await,
            "views" => views::run().await,
            "scale" => scale::run().await,
            "memory" => memory::run().await,
            "requests" => requests::run().await,
            _ if case.starts_with("relay-") && relay::ran_in_namespace(case) => continue,
            "observed" => observed::run().await,
            "relay-small" => relay::small().await,
            "relay-bulk" => relay::bulk().await,
            "relay-new" => relay::new().await,
            "relay-idle" => relay::idle().await,
            "recipes" => recipes::run(3).await,
            _ => recipes::run(1).await,
        };
        println!("{table}");
    }
    ExitCode::SUCCESS
}
