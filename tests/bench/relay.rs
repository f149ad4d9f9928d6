//! What relaying plain TCP costs the relay, with stock programs at both ends.

use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use zklb_localzk::free_port;
use zklb_testkit::procfs::cpu_time;
use zklb_testkit::{Cluster, Process, Program};

use crate::bare;
use crate::effort::rounds;
use crate::hop::Contender;
use crate::table::Table;

/// The contenders are within a few percent of each other, which only many short rounds resolve.
const ROUNDS: u32 = 41;
const IDLE: Duration = Duration::from_secs(3);
const IDLE_CONNECTIONS: usize = 5000;

pub async fn small() -> Table {
    let title = "redis-benchmark's GET on 50 connections";
    cost(
        title,
        &Contender::ALL,
        ["µs of CPU per request", "requests a second"],
        Program::redis,
        async |port| get(port, 15_000, "-c 50").await,
    )
    .await
}

pub async fn new() -> Table {
    new_through(&Contender::ALL).await
}

pub async fn access_log() -> Table {
    new_through(&[Contender::Logging, Contender::OneHop]).await
}

async fn new_through(contenders: &[Contender]) -> Table {
    let title = "redis-benchmark's GET on a new connection each, 50 at once";
    cost(
        title,
        contenders,
        ["µs of CPU per connection", "connections a second"],
        Program::redis,
        async |port| get(port, 4_000, "-c 50 -k 0").await,
    )
    .await
}

pub async fn bulk() -> Table {
    let iperf =
        async || Program::start(free_port().unwrap(), "iperf3 -s -B 127.0.0.1 -p PORT", "").await;
    cost(
        "iperf3 on one connection",
        &Contender::ALL,
        ["µs of CPU per MB", "MB a second"],
        iperf,
        async |port| {
            let report =
                Process::run(&format!("iperf3 -c 127.0.0.1 -p {port} -n 500M --json")).await;
            serde_json::from_str::<Value>(&report).unwrap()["end"]["sum_received"]["bytes"]
                .as_f64()
                .unwrap()
                / 1e6
        },
    )
    .await
}

async fn get(port: u16, requests: u32, flags: &str) -> f64 {
    let report =
        Process::run(&format!("redis-benchmark -p {port} -t get -n {requests} {flags} --csv"))
            .await;
    assert!(report.contains(r#""GET""#), "{report}");
    requests.into()
}

/// `load` works through a port, and returns how many units it has done.
async fn cost(
    title: &str,
    entrants: &[Contender],
    [per_unit, per_second]: [&'static str; 2],
    program: impl AsyncFn() -> Program,
    load: impl AsyncFn(u16) -> f64,
) -> Table {
    let mut table = Table::new(title);
    let cluster = Cluster::start(1).await;
    let mut contenders = Vec::new();
    for contender in entrants {
        let program = program().await;
        contenders.push((contender.name(), contender.start(&cluster, program.port).await, program));
    }
    for round in rounds(ROUNDS) {
        for (name, hop, _) in &contenders {
            // iperf3 listens anew after each client.
            sleep(Duration::from_millis(50)).await;
            let began = Instant::now();
            let used = hop.cpu_time();
            let units = load(hop.port).await;
            table.add(
                per_unit,
                name,
                hop.cpu_time().saturating_sub(used).as_secs_f64() * 1e6 / units,
            );
            table.add(per_second, name, units / began.elapsed().as_secs_f64());
        }
        fastrand::Rng::with_seed(round.into()).shuffle(&mut contenders);
    }
    table
}

pub async fn idle() -> Table {
    let mut table = Table::new("5,000 idle connections, after 100 kB each way on each");
    let text = "x".repeat(100_000);
    let request = format!("*2\r\n$4\r\nECHO\r\n$100000\r\n{text}\r\n");
    let mut reply = vec![0; text.len() + 11];
    let cluster = Cluster::start(1).await;
    for contender in rounds(3).flat_map(|_| Contender::ALL) {
        let redis = Program::redis().await;
        let name = contender.name();
        let hop = contender.start(&cluster, redis.port).await;
        let before = hop.resident();
        let mut streams = Vec::new();
        for _ in 0..IDLE_CONNECTIONS {
            let mut stream = bare::connect(hop.port).await;
            stream.write_all(request.as_bytes()).await.unwrap();
            stream.read_exact(&mut reply).await.unwrap();
            streams.push(stream);
        }
        let observed = hop.observer.as_ref().map(|observer| (observer, cpu_time(observer)));
        sleep(IDLE).await;
        let growth = (hop.resident() - before) as f64 / 1024.0;
        table.add("KiB of growth per connection", name, growth / IDLE_CONNECTIONS as f64);
        if let Some((observer, used)) = observed {
            table.add(
                "% of a core for the observer",
                name,
                100.0 * (cpu_time(observer) - used).div_duration_f64(IDLE),
            );
        }
    }
    table
}
