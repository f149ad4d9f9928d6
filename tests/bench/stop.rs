//! A server that is told to stop, under sessions whose requests have little time.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use zklb_testkit::{Cluster, Signal};

use crate::effort::rounds;
use crate::network::{far_servers, far_zookeeper};
use crate::sessions::free_ports_at_once;
use crate::table::Table;

pub async fn run() -> Table {
    let mut table =
        Table::new("SIGTERM of a server with 1,500 sessions, each with 2 requests a second");
    free_ports_at_once();
    let cluster = Cluster::start(1).await;
    for _ in rounds(3) {
        let mut servers = far_servers(&cluster, 3, "").await;
        let flags = format!("--zk {} --rate 2 --timeout 1s --no-retry", far_zookeeper(&cluster));
        let runner = cluster.runner(4500, &flags);
        runner.landed().await;
        sleep(Duration::from_secs(1)).await;

        let began = Instant::now();
        servers[0].signal(Signal::TERM);
        assert!(servers[0].exit().await.success());
        table.add("ms until it has exited", "zklb", began.elapsed().as_secs_f64() * 1e3);
        sleep(Duration::from_secs(1)).await;
        let summary = runner.finish().await;
        for (measure, key) in [("sessions moved", "moves"), ("requests failed", "failed")] {
            table.add(measure, "zklb", summary[key].as_f64().unwrap());
        }
        drop(servers);
        cluster.clear().await;
    }
    table
}
