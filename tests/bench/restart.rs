//! A server is killed and comes back, under steady load. The kernel counts the connections.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use zklb_testkit::procfs::established;
use zklb_testkit::{Cluster, Runner, WorkServer, spread};

use crate::effort::{effort, rounds};
use crate::haproxy::HaProxy;
use crate::network::{far_flags, far_servers, far_zookeeper};
use crate::nginx;
use crate::table::Table;

const SESSIONS: u32 = 2000;

pub async fn run() -> Table {
    let mut table = Table::new("one of 8 servers with 2,000 busy sessions is killed and restarted");
    for _ in rounds(3) {
        let cluster = Cluster::start(1).await;
        let mut servers = far_servers(&cluster, 8, "").await;
        let runner =
            cluster.runner(SESSIONS, &format!("--no-retry --zk {}", far_zookeeper(&cluster)));
        restart(&mut table, "zklb", &cluster, &mut servers, "", runner).await;

        drop(servers);
        let mut servers = far_servers(&cluster, 8, "--no-rebalance").await;
        let proxy = HaProxy::tuned(&servers).await;
        let runner = Runner::fixed(&proxy.address.to_string(), SESSIONS, "--no-retry");
        restart(&mut table, "HAProxy, tuned", &cluster, &mut servers, "--no-rebalance", runner)
            .await;

        drop(servers);
        let mut servers = far_servers(&cluster, 8, "--no-rebalance").await;
        let proxy = nginx::run(servers.iter().map(|server| server.port)).await;
        let runner = Runner::fixed(&proxy.address(), SESSIONS, "--no-retry");
        restart(&mut table, "nginx", &cluster, &mut servers, "--no-rebalance", runner).await;
    }
    table
}

async fn restart(
    table: &mut Table,
    who: &'static str,
    cluster: &Cluster,
    servers: &mut Vec<WorkServer>,
    flags: &str,
    runner: Runner,
) {
    runner.landed().await;
    sleep(Duration::from_secs(3)).await;
    let victim = servers.pop().unwrap();
    let port = victim.port;
    let orphans = victim.count().await;
    drop(victim);
    runner.fails_over(orphans as usize).await;

    let restarted = Instant::now();
    let moves_before = runner.moves();
    let mut level_after = None;
    servers.push(cluster.server_on(port, &format!("{} {flags}", far_flags())).await);
    let gap = || spread(&Vec::from_iter(servers.iter().map(|server| established(server.port))));
    while restarted.elapsed() < Duration::from_secs(effort(10, 6)) {
        if level_after.is_none() && gap() <= 2 {
            level_after = Some((restarted.elapsed(), runner.moves()));
        }
        sleep(Duration::from_millis(200)).await;
    }
    table.add("most minus fewest at the end", who, gap().into());
    table.add("sessions on the restarted server", who, established(port).into());
    if let Some((time, moves_then)) = level_after {
        table.add("ms until within 2", who, time.as_secs_f64() * 1e3);
        table.add("moves", who, (runner.moves() - moves_before) as f64);
        table.add("moves once within 2", who, (runner.moves() - moves_then) as f64);
    }
    table.add(
        "requests failed, all by the kill",
        who,
        runner.finish().await["failed"].as_f64().unwrap(),
    );
}
