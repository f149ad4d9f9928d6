//! Opening and closing sessions. A hello and its welcome are one round trip, as an echo is.

use std::fs;
use std::time::Instant;

use futures_util::future::join_all;
use zklb_client::Client;
use zklb_testkit::Cluster;

use crate::bare;
use crate::effort::rounds;
use crate::requests::rate;
use crate::table::Table;

const AT_ONCE: usize = 8;

pub async fn run() -> Table {
    let mut table = Table::new("8 tasks open and close sessions, with the counters in ZooKeeper");
    free_ports_at_once();
    let one = Cluster::start(1).await;
    let eight = Cluster::start(1).await;
    let floors = join_all((0..8).map(|_| bare::start())).await;
    let ports = Vec::from_iter(floors.iter().map(|it| it.port));
    let _servers = (one.servers(1).await, eight.servers(8).await);
    let [one, eight] = [&one, &eight].map(|cluster| Client::new(cluster.service()));
    for _ in rounds(9) {
        for (servers, client, ports) in [("one", &one, &ports[..1]), ("eight", &eight, &ports)] {
            let measure = format!("new sessions a second, on {servers}");
            table.add(&measure, "zklb", churn(client).await);
            table.add(&measure, "bare connect and echo", unframed(ports).await);
        }
    }
    table
}

/// Closed connections would keep their ports for a second, which holds every contender to 14,000 a second.
pub fn free_ports_at_once() {
    fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0").unwrap();
}

pub async fn churn(client: &Client) -> f64 {
    rate(vec![client.clone(); AT_ONCE], |client, until| async move {
        let mut opened = 0;
        while Instant::now() < until {
            client.connect().await.unwrap().close().await;
            opened += 1;
        }
        opened
    })
    .await
}

/// Each task dials the `ports` in turn, from a place of its own.
async fn unframed(ports: &[u16]) -> f64 {
    let tasks = Vec::from_iter((0..AT_ONCE).map(|first| (first, ports.to_vec())));
    rate(tasks, |(first, ports), until| async move {
        let mut opened = 0;
        while Instant::now() < until {
            let port = ports[(first + opened as usize) % ports.len()];
            bare::echo(&mut bare::connect(port).await).await;
            opened += 1;
        }
        opened
    })
    .await
}
