//! Servers that shed what is over their share, under load that is not safe to send twice.

use std::time::Instant;

use zklb_testkit::simulation::simulate_events;
use zklb_testkit::{Cluster, WorkServer, eventually, eventually_eq, spread};

async fn counts(servers: &[WorkServer]) -> Vec<u32> {
    futures_util::future::join_all(servers.iter().map(WorkServer::count)).await
}

/// Waits until each server is within two sessions of its share. The simulation shows that nothing moves after that.
async fn reaches(servers: &[WorkServer], shares: &[u32]) {
    let is_level = async || {
        let counts = counts(servers).await;
        counts.iter().zip(shares).all(|(count, share)| count.abs_diff(*share) <= 2)
            && counts.iter().sum::<u32>() == shares.iter().sum::<u32>()
    };
    eventually(&format!("shares of {shares:?}"), is_level).await;
}

#[tokio::test]
async fn a_fourth_server_takes_its_share_and_no_request_fails() {
    let cluster = Cluster::shared().await;
    let mut servers = cluster.servers(3).await;
    // A rate that saturated a debug build would delay the counts by seconds, and servers would shed on stale ones.
    let runner = cluster.runner(300, "--no-retry --rate 2");
    assert_eq!(cluster.settles(&servers, 300).await, [100; 3]);

    servers.push(cluster.server("").await);
    reaches(&servers, &[75; 4]).await;
    let summary = runner.finish_unharmed().await;
    assert!(summary["moves"].as_u64().unwrap() <= 77 && summary["failovers"] == 0, "{summary}");
}

#[tokio::test]
async fn an_empty_server_fills_among_many_that_are_barely_over_their_share() {
    let cluster = Cluster::shared().await;
    let mut servers = cluster.servers(24).await;
    let runner = cluster.runner(240, "--no-retry");
    assert_eq!(cluster.settles(&servers, 240).await, [10; 24]);

    servers.push(cluster.server("").await);
    eventually("it to fill", async || spread(&counts(&servers).await) <= 2).await;
    assert!(runner.finish_unharmed().await["moves"].as_u64().unwrap() <= 10);
}

#[tokio::test]
async fn shares_follow_the_weights_and_caps_that_are_set_live() {
    let cluster = Cluster::shared().await;
    let servers = [
        cluster.server("").await,
        cluster.server("--weight 2").await,
        cluster.server("--weight 5").await,
    ];
    let runner = cluster.runner(320, "--no-retry --rate 5");
    assert_eq!(cluster.settles(&servers, 320).await, [40, 80, 200]);

    let heavy = servers[2].address();
    cluster.zklb(&format!("config set weight 1 --server {heavy}")).await.unwrap();
    reaches(&servers, &[80, 160, 80]).await;
    cluster.zklb("config set max-connections=120").await.unwrap();
    reaches(&servers, &[100, 120, 100]).await;
    servers[1].holds(120).await;
    runner.finish_unharmed().await;
}

#[tokio::test]
async fn a_live_setting_overrules_no_rebalance_and_the_flags_rate_then_holds() {
    let cluster = Cluster::shared().await;
    let old = cluster.server("--no-rebalance --rebalance-rate 5").await;
    let runner = cluster.runner(100, "--no-retry");
    old.holds(100).await;
    let _new = cluster.server("").await;

    let began = Instant::now();
    cluster.zklb("config set rebalance on").await.unwrap();
    eventually("a few moves", async || runner.moves() >= 5).await;
    assert!(runner.moves() as f64 <= 5.0 * began.elapsed().as_secs_f64() + 1.0);
    runner.finish_unharmed().await;
}

#[tokio::test]
async fn a_slow_start_gives_a_new_server_its_share_by_degrees() {
    let cluster = Cluster::chrooted().await;
    let mut servers = cluster.servers(1).await;
    let _runner = cluster.runner(220, "--no-retry");
    cluster.settles(&servers, 220).await;

    servers.push(cluster.server("--slow-start 24h").await);
    reaches(&servers, &[200, 20]).await;
    assert!(cluster.zklb("status").await.unwrap().contains("up, warming 10%"));

    servers[1] = cluster.server("--slow-start 3s").await;
    eventually_eq("a level pair", true, async || spread(&counts(&servers).await) <= 2).await;
}

#[test]
fn a_simulated_fleet_converges_after_each_event_and_does_not_oscillate() {
    for (event, report) in simulate_events(40, 20_000, 30) {
        // A crash leaves no excess, but its sessions land a little unevenly and a few then move.
        let has_few_moves = report.moves <= report.excess + (report.excess + report.unplaced) / 10;
        assert!(report.level_after.is_some() && has_few_moves, "{event}: {report:?}");
        // Sessions on their way count twice, so a newcomer can overshoot, by about the tolerance.
        assert!(report.late_moves == 0 && report.swing <= 5, "{event}: {report:?}");
    }
}
