//! How far the published counter trails the true one, and what that costs in writes.

use std::time::{Duration, Instant};

use zklb_client::Client;
use zklb_testkit::Cluster;

use crate::effort::rounds;
use crate::table::Table;

pub async fn run() -> Table {
    let mut table = Table::new("one server under churn, a three-node ensemble");
    let cluster = Cluster::start(3).await;
    let server = cluster.server("").await;
    let client = Client::new(vec![server.address()]);
    let mut kept = Vec::new();
    let version = async || cluster.records().await[0].1.version;
    for _ in rounds(20) {
        let before = version().await;
        let began = Instant::now();
        let mut changes = 0.0;
        // Ends at a random point between two writes.
        let churn = Duration::from_millis(fastrand::u64(1000..1050));
        while began.elapsed() < churn {
            client.connect().await.unwrap().close().await;
            changes += 2.0;
        }
        // A few sessions stay open, so that the final count is one that no earlier write can have held.
        for _ in 0..3 {
            kept.push(client.connect().await.unwrap());
        }
        let last_change = Instant::now();
        while cluster.published().await != [(server.port, kept.len() as u32)] {}
        table.add(
            "ms from last change to visible",
            "zklb",
            last_change.elapsed().as_secs_f64() * 1e3,
        );

        let seconds = began.elapsed().as_secs_f64();
        table.add("writes a second", "zklb", f64::from(version().await - before) / seconds);
        table.add("accepts and closes a second", "zklb", changes / seconds);
    }
    table
}
