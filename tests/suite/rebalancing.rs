//! Servers that shed what is over their share, under load that is not safe to send twice.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;
use zklb_localzk::free_port;
use zklb_testkit::simulation::life_story;
use zklb_testkit::{Cluster, Fault, Proxy, Runner, WorkServer, eventually, eventually_eq, spread};

/// Several reviews.
const WATCH_FOR: Duration = Duration::from_secs(4);

async fn counts(servers: &[WorkServer]) -> Vec<u32> {
    futures_util::future::join_all(servers.iter().map(WorkServer::count)).await
}

/// Waits until each server is within two sessions of its share and nothing moves any more.
async fn comes_to_rest(servers: &[WorkServer], shares: &[u32], runner: &Runner) {
    let is_level = async || {
        let counts = counts(servers).await;
        counts.iter().zip(shares).all(|(count, share)| count.abs_diff(*share) <= 2)
            && counts.iter().sum::<u32>() == shares.iter().sum::<u32>()
    };
    eventually(&format!("shares of {shares:?}"), is_level).await;
    sleep(Duration::from_secs(2)).await;
    let moves = runner.moves();
    sleep(WATCH_FOR).await;
    assert!(runner.moves() == moves && is_level().await, "{:?}", counts(servers).await);
}

#[tokio::test]
async fn a_restarted_server_gets_its_share_back_with_few_moves_and_then_none() {
    let cluster = Cluster::start(1).await;
    let mut servers = cluster.servers(8).await;
    let runner = cluster.runner(2000, "--no-retry");
    cluster.settles(&servers, 2000).await;
    let victim = servers.pop().unwrap();
    let (port, orphans) = (victim.port, victim.count().await);
    drop(victim);
    runner.fails_over(orphans as usize).await;

    servers.push(cluster.server_on(port, "").await);
    comes_to_rest(&servers, &[250; 8], &runner).await;
    assert!(spread(&counts(&servers).await) <= 2);
    let summary = runner.finish().await;
    assert!(summary["moves"].as_u64().unwrap() <= 275, "{summary}");
}

#[tokio::test]
async fn a_fourth_server_takes_its_share_and_no_request_fails() {
    let cluster = Cluster::start(1).await;
    let mut servers = cluster.servers(3).await;
    let runner = cluster.runner(300, "--no-retry --rate 10");
    assert_eq!(cluster.settles(&servers, 300).await, [100; 3]);

    servers.push(cluster.server("").await);
    comes_to_rest(&servers, &[75; 4], &runner).await;
    let summary = runner.finish_unharmed().await;
    assert!(summary["moves"].as_u64().unwrap() <= 77 && summary["failovers"] == 0, "{summary}");
}

#[tokio::test]
async fn an_empty_server_fills_among_many_that_are_barely_over_their_share() {
    let cluster = Cluster::start(1).await;
    let mut servers = cluster.servers(24).await;
    let runner = cluster.runner(240, "--no-retry");
    assert_eq!(cluster.settles(&servers, 240).await, [10; 24]);

    servers.push(cluster.server("").await);
    eventually("it to fill", async || spread(&counts(&servers).await) <= 2).await;
    assert!(runner.finish_unharmed().await["moves"].as_u64().unwrap() <= 10);
}

#[tokio::test]
async fn shares_follow_the_weights_and_caps_that_are_set_live() {
    let cluster = Cluster::start(1).await;
    let servers = [
        cluster.server("").await,
        cluster.server("--weight 2").await,
        cluster.server("--weight 5").await,
    ];
    let runner = cluster.runner(320, "--no-retry --rate 5");
    assert_eq!(cluster.settles(&servers, 320).await, [40, 80, 200]);

    let heavy = servers[2].address();
    cluster.zklb(&format!("config set weight 1 --server {heavy}")).await.unwrap();
    comes_to_rest(&servers, &[80, 160, 80], &runner).await;
    cluster.zklb("config set max-connections=120").await.unwrap();
    comes_to_rest(&servers, &[100, 120, 100], &runner).await;
    assert_eq!(servers[1].count().await, 120);
    runner.finish_unharmed().await;
}

#[tokio::test]
async fn nothing_moves_while_rebalancing_is_off_or_zookeeper_is_away() {
    let mut cluster = Cluster::start(1).await;
    let mut servers = vec![cluster.server("--no-rebalance --rebalance-rate 5").await];
    let runner = cluster.runner(100, "--no-retry");
    cluster.settles(&servers, 100).await;
    servers.push(cluster.server("").await);
    sleep(WATCH_FOR).await;
    assert_eq!(runner.moves(), 0);

    cluster.zklb("config set rebalance on").await.unwrap();
    eventually("a move", async || runner.moves() > 0).await;
    cluster.ensemble.nodes_mut()[0].kill();
    // The plan of the last review runs out.
    sleep(Duration::from_secs(2)).await;
    let moves = runner.moves();
    sleep(WATCH_FOR).await;
    assert!(runner.moves() == moves && moves < 40, "{moves}, then {}", runner.moves());

    cluster.ensemble.revive().await.unwrap();
    cluster.zklb("config set rebalance-rate 100").await.unwrap();
    comes_to_rest(&servers, &[50, 50], &runner).await;
    runner.finish_unharmed().await;
}

#[tokio::test]
async fn peers_that_are_listed_but_take_no_sessions_keep_no_real_one_from_filling() {
    let cluster = Cluster::start(1).await;
    let mut servers = cluster.servers(2).await;
    let runner = cluster.runner(120, "--no-retry --rate 5");
    cluster.settles(&servers, 120).await;

    let silent = Proxy::start(servers[0].port);
    silent.set(Fault::BlackHole);
    for (id, port) in [("refuses", free_port().unwrap()), ("silent", silent.port())] {
        let record =
            json!({ "address": "127.0.0.1", "port": port, "zklb": { "protocol": "zklb/1" } });
        cluster.plant(id, record).await;
    }
    servers.push(cluster.server("").await);
    comes_to_rest(&servers, &[40; 3], &runner).await;
    assert!(runner.finish_unharmed().await["moves"].as_u64().unwrap() <= 44);
}

#[tokio::test]
async fn a_slow_start_gives_a_new_server_its_share_by_degrees() {
    let cluster = Cluster::start(1).await;
    let mut servers = cluster.servers(1).await;
    let runner = cluster.runner(220, "--no-retry");
    cluster.settles(&servers, 220).await;

    // At a tenth of its weight, it gets neither its whole share nor all the new sessions.
    servers.push(cluster.server("--slow-start 24h").await);
    comes_to_rest(&servers, &[200, 20], &runner).await;
    let newcomers = cluster.runner(110, "--rate 0");
    assert!(cluster.settles(&servers, 330).await[1].abs_diff(30) <= 2);
    assert!(cluster.zklb("status").await.unwrap().contains("up, warming 10%"));
    drop(newcomers);

    servers[1] = cluster.server("--slow-start 3s").await;
    eventually_eq("a level pair", true, async || spread(&counts(&servers).await) <= 2).await;
}

#[test]
fn a_simulated_fleet_converges_after_each_event_and_does_not_oscillate() {
    for (event, report) in life_story(40, 20_000, 30) {
        // A crash leaves no excess, but its sessions land a little unevenly and a few then move.
        let is_thrifty = report.moves <= report.excess + (report.excess + report.homeless) / 10;
        assert!(report.level_after.is_some() && is_thrifty, "{event}: {report:?}");
        // Sessions on their way count twice, so a newcomer can overshoot, by about the tolerance.
        assert!(report.late_moves == 0 && report.swing <= 5, "{event}: {report:?}");
    }
}
