//! Servers and clients that die, freeze or stop.

use std::time::Duration;

use zklb_client::{CallError, Client, ConnectError, Request};
use zklb_testkit::{Cluster, Signal, eventually_eq, in_time, spread};

/// A cluster whose session timeout is so long that a failover which waited for ZooKeeper would time its test out.
async fn cluster_that_never_notices() -> Cluster {
    let mut cluster = Cluster::shared().await;
    cluster.session_timeout = "60s";
    cluster
}

#[tokio::test]
async fn a_killed_servers_sessions_resume_elsewhere_and_no_idempotent_request_fails() {
    let cluster = cluster_that_never_notices().await;
    let mut servers = cluster.servers(3).await;
    let runner = cluster.runner(300, "--rate 20");
    runner.landed().await;
    servers[2].holds(100).await;

    servers.pop();
    runner.fails_over(100).await;
    assert_eq!(cluster.records().await.len(), 3);
    for survivor in &servers {
        survivor.holds(150).await;
    }
    assert_eq!(runner.finish_unharmed().await["failovers"], 100);
}

#[tokio::test]
async fn a_frozen_servers_sessions_resume_elsewhere_and_no_idempotent_request_fails() {
    let cluster = cluster_that_never_notices().await;
    let servers = cluster.servers(3).await;
    let frozen = &servers[2];
    let onto_frozen = format!("to {}", servers[2].address());
    // Each session sends at least once within the three heartbeats.
    let runner = cluster.runner(60, "--rate 2 --heartbeat 500ms");
    runner.landed().await;
    let orphans = cluster.settles(&servers, 60).await[2];

    frozen.signal(Signal::STOP);
    runner.fails_over(orphans as usize).await;
    assert!(
        runner
            .failovers()
            .iter()
            .all(|line| line.contains("silent") && !line.contains(&onto_frozen))
    );
    runner.finish_unharmed().await;
}

#[tokio::test]
async fn a_crash_fails_only_what_may_have_run_and_is_not_idempotent() {
    let cluster = cluster_that_never_notices().await;
    let doomed = cluster.server("").await;
    let session = Client::builder(cluster.service()).heartbeat(Duration::from_millis(300)).build();
    let session = session.connect().await.unwrap();
    let _heir = cluster.server("").await;

    doomed.signal(Signal::STOP);
    eventually_eq("a reply", None, async || {
        tokio::time::timeout(Duration::from_millis(100), session.call("ping")).await.ok().map(drop)
    })
    .await;
    let once = session.send("once").await;
    let again = session.send(Request::idempotent("again")).await;
    assert_eq!(in_time("the error", once).await, Err(CallError::Interrupted));
    assert_eq!(in_time("the retry", again).await.unwrap(), "again");
}

#[tokio::test]
async fn a_stopped_server_fails_no_request_and_deregisters() {
    let cluster = cluster_that_never_notices().await;
    let mut servers = cluster.servers(3).await;
    let runner = cluster.runner(60, "--rate 200 --no-retry");
    runner.landed().await;

    for signal in [Signal::TERM, Signal::INT] {
        let mut leaving = servers.pop().unwrap();
        leaving.signal(signal);
        assert!(leaving.exit().await.success());
        assert_eq!(cluster.records().await.len(), servers.len());
        cluster.settles(&servers, 60).await;
    }
    let summary = runner.finish_unharmed().await;
    assert!(summary["failovers"] == 0 && summary["moves"] == 20 + 30, "{summary}");
}

#[tokio::test]
async fn the_sessions_of_a_client_that_vanished_are_reaped_and_come_back_evenly() {
    let cluster = Cluster::shared().await;
    let servers = cluster.servers(8).await;
    let runner = cluster.runner(200, "--rate 0 --heartbeat 300ms");
    runner.landed().await;
    cluster.settles(&servers, 200).await;

    runner.signal(Signal::STOP);
    cluster.settles(&servers, 0).await;
    runner.signal(Signal::CONT);
    runner.fails_over(200).await;
    let counts = cluster.settles(&servers, 200).await;
    assert!(spread(&counts) <= 8, "{counts:?}");
}

#[tokio::test]
async fn a_frozen_server_is_not_mistaken_for_a_missing_zookeeper() {
    let cluster = cluster_that_never_notices().await;
    let server = cluster.server("").await;
    server.signal(Signal::STOP);
    let client = Client::builder(cluster.service()).connect_timeout(Duration::from_secs(3)).build();
    assert_eq!(client.connect().await.unwrap_err(), ConnectError::TimedOut);
}
