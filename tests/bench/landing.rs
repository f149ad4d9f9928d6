//! A storm of sessions from independent processes.

use std::time::Instant;

use futures_util::future::join_all;
use zklb_testkit::procfs::established;
use zklb_testkit::{Cluster, Process, Runner, WorkServer, eventually_eq, spread};

use crate::effort::rounds;
use crate::haproxy::HaProxy;
use crate::minimum;
use crate::table::Table;

const PROCESSES: usize = 16;
const EACH: u32 = 125;

pub async fn run() -> Table {
    let mut table = Table::new("2,000 sessions from 16 processes at once, 8 servers");
    let cluster = Cluster::start(1).await;
    let servers = cluster.servers_with(8, "--no-rebalance").await;
    let proxies = join_all((0..PROCESSES).map(|_| HaProxy::plain(&servers))).await;
    let through_its_own =
        |n: usize| Runner::fixed(&proxies[n].address.to_string(), EACH, "--rate 0").process;
    let contenders: [(_, &dyn Fn(usize) -> Process); 3] = [
        ("zklb", &|_| cluster.runner(EACH, "--rate 0").process),
        ("16 HAProxy instances", &through_its_own),
        ("the published minimum", &|_| minimum::start(&cluster, EACH)),
    ];
    for _ in rounds(9) {
        for (who, start) in contenders {
            cluster.settles(&servers, 0).await;
            land(&mut table, who, &servers, start).await;
        }
    }
    table
}

async fn land(
    table: &mut Table,
    who: &str,
    servers: &[WorkServer],
    start: impl Fn(usize) -> Process,
) {
    let began = Instant::now();
    let _processes = Vec::from_iter((0..PROCESSES).map(start));
    // Only to tell the time, because the kernel's table is slow to read.
    let total = async || join_all(servers.iter().map(WorkServer::count)).await.iter().sum::<u32>();
    eventually_eq("the sessions", 2000, total).await;
    let time = began.elapsed();

    // Seats count too, so the last of them must have been kept or given back.
    let (mut counts, mut before) = (Vec::new(), Vec::new());
    eventually_eq("the kernel's count", (2000, true), async || {
        let now = servers.iter().map(|server| established(server.port)).collect();
        before = std::mem::replace(&mut counts, now);
        (counts.iter().sum::<u32>(), counts == before)
    })
    .await;
    table.add("most minus fewest", who, spread(&counts).into());
    table.add("ms to land, from process start", who, time.as_secs_f64() * 1e3);
}
