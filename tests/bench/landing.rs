//! A storm of sessions from independent processes.

use std::time::Instant;

use futures_util::future::join_all;
use zklb_testkit::procfs::established;
use zklb_testkit::{Cluster, Runner, WorkServer, eventually_eq, spread};

use crate::haproxy::HaProxy;
use crate::table::{ROUNDS, Table};

const PROCESSES: usize = 16;
const EACH: u32 = 125;

pub async fn run() -> Table {
    let mut table = Table::new("landing: 2,000 sessions from 16 processes at once, 8 servers");
    let cluster = Cluster::start(1).await;
    let servers = cluster.servers_with(8, "--no-rebalance").await;
    let proxies = join_all((0..PROCESSES).map(|_| HaProxy::plain(&servers))).await;
    for _ in 0..ROUNDS {
        cluster.settles(&servers, 0).await;
        land(&mut table, "zklb", &servers, |_| cluster.runner(EACH, "--rate 0")).await;
        cluster.settles(&servers, 0).await;
        let through_its_own =
            |n: usize| Runner::fixed(&proxies[n].address.to_string(), EACH, "--rate 0");
        land(&mut table, "16 HAProxy instances", &servers, through_its_own).await;
    }
    table
}

async fn land(
    table: &mut Table,
    who: &'static str,
    servers: &[WorkServer],
    start: impl Fn(usize) -> Runner,
) {
    let began = Instant::now();
    let runners: Vec<_> = (0..PROCESSES).map(start).collect();
    let total = async || join_all(servers.iter().map(WorkServer::count)).await.iter().sum::<u32>();
    eventually_eq("the sessions", 2000, total).await;
    let time = began.elapsed();

    join_all(runners.iter().map(Runner::landed)).await;
    let mut counts = Vec::new();
    eventually_eq("the kernel's count", 2000, async || {
        counts = servers.iter().map(|server| established(server.port)).collect();
        counts.iter().sum::<u32>()
    })
    .await;
    table.add("most minus fewest", who, spread(&counts).into());
    table.add("ms to land, from process start", who, time.as_secs_f64() * 1e3);
}
