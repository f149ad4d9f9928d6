//! Servers and clients that die, freeze or stop.

use std::time::Duration;

use zklb_client::{CallError, Client, ConnectError, Request};
use zklb_testkit::{
    Cluster, Fault, Proxy, Runner, Signal, WorkServer, eventually_eq, in_time, spread,
};

/// Long enough that any failover which waited for ZooKeeper would time its test out.
async fn cluster_that_never_notices() -> Cluster {
    let mut cluster = Cluster::start(1).await;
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
async fn a_frozen_server_is_left_and_nobody_goes_back_until_it_answers() {
    let cluster = cluster_that_never_notices().await;
    // Rebalancing would begin to refill it before it is seen to be empty.
    let servers = cluster.servers_with(3, "--no-rebalance").await;
    let (frozen, onto_frozen) = (&servers[2], format!("to {}", servers[2].address()));
    // Each session sends at least once within the three heartbeats.
    let runner = cluster.runner(300, "--rate 2 --heartbeat 300ms");
    runner.landed().await;
    let orphans = cluster.settles(&servers, 300).await[2];

    frozen.signal(Signal::STOP);
    runner.fails_over(orphans as usize).await;
    assert!(
        runner
            .failovers()
            .iter()
            .all(|line| line.contains("silent") && !line.contains(&onto_frozen))
    );

    // A process that has never met it finds it listed, and the least loaded.
    let (newcomer, mut sessions) = (Client::new(cluster.service()), Vec::new());
    for _ in 0..10 {
        sessions.push(newcomer.connect().await.unwrap());
    }
    assert!(sessions.iter().all(|session| session.server() != Some(frozen.address())));

    frozen.signal(Signal::CONT);
    frozen.holds(0).await;
    let next_server = async || newcomer.connect().await.unwrap().server();
    eventually_eq("the server of a new session", Some(frozen.address()), next_server).await;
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
    let cluster = Cluster::start(1).await;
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
async fn with_every_server_stopped_calls_say_so_and_old_addresses_are_left_alone() {
    let cluster = Cluster::start(1).await;
    let mut server = cluster.server("").await;
    let client = Client::builder(cluster.service()).connect_timeout(Duration::from_secs(1)).build();
    let session = client.connect().await.unwrap();

    server.signal(Signal::TERM);
    server.exit().await;
    let no_servers =
        |error| matches!(error, CallError::Unavailable(ConnectError::NoServers { .. }));
    eventually_eq("\"no servers\"", true, async || session.call("x").await.is_err_and(no_servers))
        .await;

    let old_address = tokio::net::TcpListener::bind(("127.0.0.1", server.port)).await.unwrap();
    tokio::select! {
        _ = old_address.accept() => panic!("the old address was dialled"),
        () = tokio::time::sleep(Duration::from_secs(3)) => {}
    }
    let _new = cluster.server("").await;
    eventually_eq("a call", Ok("x".into()), async || session.call("x").await).await;
}

#[tokio::test]
async fn standing_in_line_on_a_slow_network_fails_no_request() {
    let mut servers = vec![WorkServer::unregistered("").await, WorkServer::unregistered("").await];
    let proxies = [Proxy::start(servers[0].port), Proxy::start(servers[1].port)];
    let list = format!("{},{}", proxies[0].address(), proxies[1].address());
    let runner = Runner::fixed(&list, 300, "--connect-timeout 500ms");
    runner.landed().await;

    // Only now, because the timeout does cut a first search short, and one may take three round trips.
    proxies.iter().for_each(|proxy| proxy.set(Fault::Late(Duration::from_millis(100))));
    servers.pop();
    servers[0].holds(300).await;
    runner.finish_unharmed().await;
}

#[tokio::test]
async fn a_frozen_server_is_not_mistaken_for_a_missing_zookeeper() {
    let cluster = cluster_that_never_notices().await;
    let server = cluster.server("").await;
    server.signal(Signal::STOP);
    let client = Client::builder(cluster.service()).connect_timeout(Duration::from_secs(3)).build();
    assert_eq!(client.connect().await.unwrap_err(), ConnectError::TimedOut);
}
