//! What 200 sessions can make a server hold, and what that does to small requests.

use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::sleep;
use zklb_client::Client;
use zklb_testkit::procfs::resident;
use zklb_testkit::{SlowClient, WorkServer};

use crate::effort::rounds;
use crate::table::{Table, quantile};

pub async fn run() -> Table {
    let mut table =
        Table::new("200 sessions with requests of 8 MiB, under the default --max-buffered");
    for _ in rounds(3) {
        for (who, slow_client) in
            [("unfinished", SlowClient::NeverFinishes), ("never read", SlowClient::NeverReads)]
        {
            let server = WorkServer::unregistered("").await;
            let client = Client::new(vec![server.address()]);
            let _slow_clients =
                JoinSet::from_iter((0..200).map(|_| slow_client.run(server.port, 8 << 20)));
            sleep(Duration::from_secs(3)).await;
            let began = Instant::now();
            let mut most = 0;
            let mut times = Vec::new();
            while began.elapsed() < Duration::from_secs(6) {
                let asked = Instant::now();
                client.connect().await.unwrap().call("x").await.unwrap();
                times.push(asked.elapsed().as_secs_f64() * 1e3);
                most = most.max(resident(&server));
                sleep(Duration::from_millis(10)).await;
            }
            table.add("MiB resident at most", who, most as f64 / f64::from(1 << 20));
            table.add("ms for a new session's small request, p99", who, quantile(&times, 0.99));
        }
    }
    table
}
