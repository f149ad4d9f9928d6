//! Opening and closing sessions. A hello and its welcome are one round trip, as an echo is.

use std::fs;
use std::time::Instant;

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
    let floor = bare::start().await;
    let _servers = (one.servers(1).await, eight.servers(8).await);
    let [one, eight] = [&one, &eight].map(|cluster| Client::new(cluster.service()));
    for _ in rounds(9) {
        table.add("new sessions a second", "zklb, one server", churn(&one).await);
        table.add("new sessions a second", "bare connect and echo", unframed(floor.port).await);
        table.add("new sessions a second", "zklb, eight servers", churn(&eight).await);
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

async fn unframed(port: u16) -> f64 {
    rate(vec![port; AT_ONCE], |port, until| async move {
        let mut opened = 0;
        while Instant::now() < until {
            bare::echo(&mut bare::connect(port).await).await;
            opened += 1;
        }
        opened
    })
    .await
}
