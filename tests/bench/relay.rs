//! What relaying plain TCP costs the relay, with stock programs at both ends.

use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use zklb_localzk::free_port;
use zklb_testkit::procfs::cpu_time;
use zklb_testkit::{Cluster, Process, Program};

use crate::bare;
use crate::hop::{Contender, Hop};
use crate::table::Table;

/// The contenders are within a few percent of each other, which five rounds do not resolve.
const ROUNDS: usize = 9;
const IDLE_CONNECTIONS: usize = 5000;

pub async fn small() -> Table {
    let title = "relay-small: redis-benchmark's GET on 50 connections";
    cost(title, ["µs of CPU per request", "requests a second"], Program::redis, async |port| {
        get(port, 100_000, "-c 50").await
    })
    .await
}

pub async fn new() -> Table {
    let title = "relay-new: redis-benchmark's GET on a new connection each, 50 at once";
    cost(
        title,
        ["µs of CPU per connection", "connections a second"],
        Program::redis,
        async |port| get(port, 10_000, "-c 50 -k 0").await,
    )
    .await
}

pub async fn bulk() -> Table {
    let iperf =
        async || Program::start(free_port().unwrap(), "iperf3 -s -B 127.0.0.1 -p PORT", "").await;
    cost(
        "relay-bulk: iperf3 on one connection",
        ["µs of CPU per MB", "MB a second"],
        iperf,
        async |port| {
            let report = Process::run(&format!("iperf3 -c 127.0.0.1 -p {port} -t 2 --json")).await;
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
    [per_unit, per_second]: [&'static str; 2],
    program: impl AsyncFn() -> Program,
    load: impl AsyncFn(u16) -> f64,
) -> Table {
    let mut table = Table::new(title);
    in_turns(ROUNDS, program, async |name, hop| {
        let observing = || hop.observer.as_ref().map(cpu_time);
        let (began, used, observed) = (Instant::now(), hop.cpu_time(), observing());
        let units = load(hop.port).await;
        table.add(per_unit, name, (hop.cpu_time() - used).as_secs_f64() * 1e6 / units);
        table.add(per_second, name, units / began.elapsed().as_secs_f64());
        if let Some((after, before)) = observing().zip(observed) {
            table.add(
                "% of a core for the observer",
                name,
                100.0 * (after - before).div_duration_f64(began.elapsed()),
            );
        }
    })
    .await;
    table
}

pub async fn idle() -> Table {
    let mut table = Table::new("relay-idle: 5,000 idle connections, after 100 kB each way on each");
    let text = "x".repeat(100_000);
    let (request, mut reply) =
        (format!("*2\r\n$4\r\nECHO\r\n$100000\r\n{text}\r\n"), vec![0; text.len() + 11]);
    in_turns(3, Program::redis, async |name, hop| {
        let (before, mut streams) = (hop.resident(), Vec::new());
        for _ in 0..IDLE_CONNECTIONS {
            let mut stream = bare::connect(hop.port).await;
            stream.write_all(request.as_bytes()).await.unwrap();
            stream.read_exact(&mut reply).await.unwrap();
            streams.push(stream);
        }
        sleep(Duration::from_secs(2)).await;
        table.add(
            "KiB of growth per connection",
            name,
            (hop.resident() - before) as f64 / 1024.0 / IDLE_CONNECTIONS as f64,
        );
    })
    .await;
    table
}

/// Each turn has new processes, and so meets no other's memory or closed connections.
async fn in_turns(
    rounds: usize,
    program: impl AsyncFn() -> Program,
    mut measure: impl AsyncFnMut(&'static str, &Hop),
) {
    let cluster = Cluster::start(1).await;
    for contender in Contender::ALL.repeat(rounds) {
        let program = program().await;
        let hop = contender.start(&cluster, program.port).await;
        // iperf3 listens anew after the connections that only saw whether it does.
        sleep(Duration::from_millis(200)).await;
        measure(contender.name(), &hop).await;
    }
}
