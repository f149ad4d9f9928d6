//! What the counters cost ZooKeeper.

use std::time::Instant;

use zklb_client::Client;
use zklb_testkit::Cluster;

#[tokio::test]
async fn under_churn_writes_merge_and_the_last_value_arrives() {
    let cluster = Cluster::shared().await;
    let servers = cluster.servers(1).await;
    let client = Client::new(vec![servers[0].address()]);
    let version = async || cluster.records().await[0].1.version;

    let began = Instant::now();
    let before = version().await;
    let mut kept = Vec::new();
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
