//! What the counters cost ZooKeeper.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use zklb_client::Client;
use zklb_testkit::{Cluster, eventually};

#[tokio::test]
async fn under_churn_writes_merge_and_the_last_value_arrives() {
    let cluster = Cluster::start(1).await;
    let servers = cluster.servers(1).await;
    let client = Client::new(vec![servers[0].address()]);
    let version = async || cluster.records().await[0].1.version;

    let began = Instant::now();
    let (before, mut kept) = (version().await, Vec::new());
    for round in 0..3000 {
        let session = client.connect().await.unwrap();
        kept.extend((round % 100 == 0).then_some(session));
    }
    cluster.settles(&servers, 30).await;
    let writes = f64::from(version().await - before);
    assert!(
        writes <= 20.0 * began.elapsed().as_secs_f64() + 1.0,
        "{writes} in {:?}",
        began.elapsed()
    );
}

#[tokio::test]
async fn clients_that_only_hold_sessions_read_nothing() {
    let cluster = Cluster::start(1).await;
    let servers = cluster.servers_with(2, "--no-rebalance").await;
    let holders: Vec<_> = (0..4).map(|_| cluster.runner(10, "--rate 10")).collect();
    for holder in &holders {
        holder.landed().await;
    }
    // ZooKeeper's own count of data and children reads under /services.
    let reads = async || cluster.metric("zk_cnt_services_read_per_namespace").await;
    let before = reads().await;
    sleep(Duration::from_secs(3)).await;
    assert_eq!(reads().await, before);

    // Nor do they read when counters change. Each server looks at its own record once it is quiet.
    let direct = Client::new(servers.iter().map(|server| server.address()).collect::<Vec<_>>());
    let _session = direct.connect().await.unwrap();
    sleep(Duration::from_secs(1)).await;
    assert!(reads().await <= before + 2, "{} after {before}", reads().await);

    // The metric does move when a client has a pick to make.
    let before = reads().await;
    let _picker = cluster.runner(1, "--rate 0");
    eventually("a read", async || reads().await > before).await;
}
