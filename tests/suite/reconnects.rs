//! After a reconnect, everything goes by what ZooKeeper says now.

use std::time::Duration;

use zklb_localzk::Ensemble;
use zklb_lock::{Config, Locks};
use zklb_testkit::{
    Backup, Cluster, Fault, Proxy, eventually, eventually_eq, in_time, reconfigure,
};

#[tokio::test]
async fn a_holder_stops_before_its_successor_starts_when_a_restart_has_shortened_its_timeout() {
    let mut cluster = Cluster::start(1).await;
    let proxy = Proxy::start(cluster.ensemble.nodes()[0].port());
    let config = Config::new(proxy.address().parse().unwrap());
    let locks = Locks::open(config.session_timeout(Duration::from_secs(60)));
    let first = locks.mutex("/m").unwrap().lock().await.unwrap();

    reconfigure(&cluster.ensemble.nodes()[0], "maxSessionTimeout=4000");
    cluster.ensemble.nodes_mut()[0].kill();
    cluster.ensemble.revive().await.unwrap();
    in_time("a write on the new connection", first.write("/proof", b"")).await.unwrap();
    proxy.set(Fault::BlackHole);
    let second =
        in_time("the successor", cluster.locks().mutex("/m").unwrap().lock()).await.unwrap();
    assert!(second.is_held() && !first.is_held());
}

#[tokio::test]
async fn a_leader_leads_again_when_a_restore_has_brought_its_old_node_back() {
    let mut cluster = Cluster::start(1).await;
    cluster.session_timeout = "30s";
    let leader = cluster.server("--ha").await;
    let election = format!("/zklb/{}/leader", cluster.name);
    let backup = Backup::of(&cluster.ensemble);
    let old = cluster.children(&election).await;
    cluster.observer().await.delete(&format!("{election}/{}", old[0]), None).await.unwrap();
    let terms = async || leader.stderr().matches("leading, in term").count();
    eventually_eq("its terms", 2, terms).await;

    backup.restore(&mut cluster.ensemble);
    cluster.ensemble.revive().await.unwrap();
    eventually_eq("its terms", 3, terms).await;
    let now = cluster.children(&election).await;
    assert!(now.len() == 1 && now != old, "{now:?}");
    eventually("its record", async || cluster.records().await.len() == 1).await;
}

#[tokio::test]
async fn one_connection_too_many_from_an_address_is_blamed_on_max_client_cnxns() {
    let ensemble = Ensemble::start_with(1, "maxClientCnxns=4", &[]).await.unwrap();
    let cluster = Cluster::on(ensemble);
    let others = [(); 3].map(|()| cluster.locks());
    for locks in &others {
        drop(locks.mutex("/m").unwrap().lock().await.unwrap());
    }
    cluster.observer().await;
    // There are three, because on a busy machine one can get a connection while another client reconnects.
    let late = [(); 3].map(|()| cluster.runner(1, ""));
    eventually("the cause", async || late.iter().any(|it| it.stderr().contains("maxClientCnxns")))
        .await;
}
