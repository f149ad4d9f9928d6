//! One of four servers turns bad under steady load, and later recovers.

use std::time::{Duration, Instant};

use tokio::time::{interval, sleep};
use zklb_localzk::free_port;
use zklb_server::Server;
use zklb_testkit::http::metric;
use zklb_testkit::{Behaviour, Cluster, EchoServer, counts, eventually, eventually_eq, spread};

use crate::effort::rounds;
use crate::table::Table;

const FAULTY_FOR: usize = 20;

pub async fn run(behaviour: Behaviour) -> Table {
    let title = format!("one of 4 servers with 200 busy sessions is {behaviour:?} for 20 s");
    let mut table = Table::new(title);
    for number in rounds(3) {
        round(&mut table, behaviour, Duration::from_secs(2) * number).await;
    }
    table
}

/// `extra` makes the rounds recover at different moments of the breaker's pause.
async fn round(table: &mut Table, behaviour: Behaviour, extra: Duration) {
    let cluster = Cluster::start(1).await;
    let admin = free_port().unwrap();
    let servers = EchoServer::several(4, Server::builder().register(cluster.service())).await;
    eventually_eq("the records", 4, async || cluster.records().await.len()).await;
    let runner =
        cluster.runner(200, &format!("--rate 10 --no-retry --timeout 200ms --admin {admin}"));
    runner.landed().await;
    // A breaker whose window is full of successes takes the longest to open, so the window is filled first.
    sleep(Duration::from_secs(11)).await;

    servers[0].set_behaviour(behaviour);
    let mut seconds = interval(Duration::from_secs(1));
    let mut totals = Vec::new();
    for _ in 0..=FAULTY_FOR {
        seconds.tick().await;
        let failed = metric(admin, "zklb_client_request_failures_total", &[]).await;
        let answered = metric(admin, "zklb_client_request_duration_seconds_count", &[]).await;
        totals.push((failed, failed + answered));
    }
    let percent = |from: usize, to: usize| {
        100.0 * (totals[to].0 - totals[from].0) / (totals[to].1 - totals[from].1)
    };
    let bad = (1..=FAULTY_FOR).rfind(|second| percent(second - 1, *second) >= 1.0).unwrap_or(0);
    table.add("% failed from 1 s to 2 s", "zklb", percent(1, 2));
    table.add("s until under 1% for good", "zklb", bad as f64);
    table.add("% failed from 10 s to 20 s", "zklb", percent(10, FAULTY_FOR));

    sleep(extra).await;
    let recovered = Instant::now();
    servers[0].set_behaviour(Behaviour::Healthy);
    eventually("its share", async || spread(&counts(&servers).await) <= 2).await;
    table.add("ms from recovery until within 2", "zklb", recovered.elapsed().as_secs_f64() * 1e3);
}
