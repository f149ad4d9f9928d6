//! How far `zklb status --watch` and the dashboard's page trail ZooKeeper when a server is killed.

use std::time::Instant;

use zklb_localzk::free_port;
use zklb_testkit::{Browser, Cluster, Process, eventually};

use crate::effort::rounds;
use crate::table::Table;

pub async fn run() -> Table {
    let mut table = Table::new("from ZooKeeper's dropping a killed server until it is shown");
    let mut cluster = Cluster::start(3).await;
    cluster.session_timeout = "2s";
    let _survivors = cluster.servers(2).await;
    let port = free_port().unwrap();
    let status = Process::spawn(&mut cluster.command("zklb", "status --watch --json"));
    let dashboard =
        Process::spawn(&mut cluster.command("zklb", &format!("dashboard --listen {port}")));
    dashboard.prints("http://").await;
    let page = Browser::open(port).await;

    for _ in rounds(20) {
        let victim = cluster.server("").await;
        let address = victim.address().to_string();
        let in_status =
            async || status.stdout().lines().last().is_some_and(|line| line.contains(&address));
        let on_page = async || {
            page.texts("tbody tr:not(.missing)").await.iter().any(|row| row.contains(&address))
        };
        eventually("the newcomer", async || in_status().await && on_page().await).await;

        let (_, watcher) =
            cluster.observer().await.list_and_watch_children(&cluster.folder()).await.unwrap();
        drop(victim);
        watcher.changed().await;
        let noticed = Instant::now();
        let (status, page) = tokio::join!(ms_while(in_status, noticed), ms_while(on_page, noticed));
        table.add("ms until status shows it", "zklb", status);
        table.add("ms until the page shows it", "zklb", page);
    }
    table
}

async fn ms_while(is_shown: impl AsyncFn() -> bool, since: Instant) -> f64 {
    eventually("the victim to go", async || !is_shown().await).await;
    since.elapsed().as_secs_f64() * 1e3
}
