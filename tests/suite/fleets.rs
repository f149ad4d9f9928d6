//! Services with more servers than a sample holds.

use std::time::Instant;

use futures_util::future::join_all;
use zklb_client::{Client, Session};
use zklb_server::{Request, Server};
use zklb_testkit::{Cluster, TestServer, eventually, eventually_eq, spread, true_count};

const READS: &str = "zk_cnt_services_read_per_namespace";

/// Starts `count` more, and waits until they have registered.
async fn add(cluster: &Cluster, servers: &mut Vec<TestServer>, count: usize, rebalance: bool) {
    let settings =
        Server::builder().register(cluster.service()).stateless(true).rebalance(rebalance);
    let echo = |_| |request: Request| async { Ok(request.into_payload()) };
    servers.extend(join_all((0..count).map(|_| TestServer::with(settings.clone(), echo))).await);
    cluster.has_children(&cluster.folder(), servers.len()).await;
}

async fn open(client: &Client, count: usize) -> Vec<Session> {
    join_all((0..count).map(async |_| client.connect().await.unwrap())).await
}

async fn counts(servers: &[TestServer]) -> Vec<u32> {
    join_all(servers.iter().map(|server| true_count(server.address.port()))).await
}

/// Beside other tests some servers answer late, and picks then rightly pass them over.
#[tokio::test]
#[ignore = "it needs the machine to itself, so scripts/test runs it last"]
async fn picks_read_a_sample_and_still_reach_every_server_and_a_newcomer_first() {
    let cluster = Cluster::start(1).await;
    let mut servers = Vec::new();
    add(&cluster, &mut servers, 160, false).await;
    let client = Client::new(cluster.service());
    let _sessions = open(&client, 800).await;
    let landed = counts(&servers).await;
    assert!(spread(&landed) <= 4, "{landed:?}");

    add(&cluster, &mut servers, 1, false).await;
    eventually_eq("the known servers", 161, async || client.sessions_by_server().len()).await;
    eventually("a session on the newcomer", async || {
        let session = client.connect().await.unwrap();
        session.server().as_ref() == Some(&servers[160].address)
    })
    .await;

    drop(client);
    let directory = cluster.directory();
    directory.changes().changed().await.unwrap();
    // The metric also counts the servers' own reads, which can come late. So the sample is taken until none is among
    // them.
    let reads_of_a_sample = async || {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        let last = directory.sample();
        let before = cluster.metric(READS).await;
        directory.refresh().await;
        eventually("another sample", async || directory.sample().entries() != last.entries()).await;
        cluster.metric(READS).await - before
    };
    eventually_eq("the reads of one sample", 128, reads_of_a_sample).await;
    assert_eq!(directory.snapshot().entries().len(), 161);
}

#[tokio::test]
async fn reviews_of_samples_fill_a_newcomer_and_writes_slow_down_with_the_fleet() {
    let cluster = Cluster::shared().await;
    let mut servers = Vec::new();
    add(&cluster, &mut servers, 40, true).await;
    let _sessions = open(&Client::new(cluster.service()), 820).await;
    add(&cluster, &mut servers, 1, true).await;
    eventually("a level fleet", async || spread(&counts(&servers).await) <= 2).await;

    let port = servers[40].address.port();
    let direct = Client::new(vec![servers[40].address.clone()]);
    let version = async || {
        let records = cluster.records().await;
        records.iter().find(|(record, _)| record["port"] == port).unwrap().1.version
    };
    let began = Instant::now();
    let before = version().await;
    let mut writes = 0.0;
    eventually("two writes of a count that keeps changing", async || {
        let round = Instant::now();
        while round.elapsed().as_secs() < 2 {
            direct.connect().await.unwrap().close().await;
        }
        writes = f64::from(version().await - before);
        writes >= 2.0
    })
    .await;
    assert!(writes <= 5.0 * began.elapsed().as_secs_f64() + 1.0, "{writes}");
}
