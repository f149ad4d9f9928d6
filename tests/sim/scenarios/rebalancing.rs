//! Servers that shed what is over their share, under load that is not safe to send twice.

use std::num::NonZeroU32;
use std::time::Duration;

use tokio::time::sleep;
use zklb_client::Client;
use zklb_sim::{Cluster, Network, Partition, Runner, SimServer, counts, eventually, spread};
use zklb_zk::{CreateMode, ZooKeeper};

use crate::{QUIET, ms, on_a_lan, with_seeds};

fn runner(cluster: &Cluster, sessions: usize, rate: u32) -> Runner {
    Runner::start(cluster, Client::builder(cluster.service()), sessions, rate)
}

/// Waits until each server is within two sessions of its share, and checks that soon nothing moves any more.
async fn comes_to_rest(servers: &[SimServer], shares: &[u32], runner: &Runner) {
    let is_level = || {
        let counts = counts(servers);
        counts.iter().zip(shares).all(|(count, share)| count.abs_diff(*share) <= 2)
            && counts.iter().sum::<u32>() == shares.iter().sum::<u32>()
    };
    eventually(&format!("shares of {shares:?}"), is_level).await;
    sleep(ms(2000)).await;
    let moves = runner.moves();
    sleep(QUIET).await;
    assert!(runner.moves() == moves && is_level(), "{:?}", counts(servers));
}

#[test]
fn a_restarted_server_gets_its_share_back_with_few_moves_and_then_none() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        let servers = cluster.servers(8, cluster.settings()).await;
        let runner = runner(&cluster, 2000, 1);
        let orphans = cluster.settles(&servers, 2000).await[7];
        servers[7].kill();
        runner.fails_over(orphans).await;

        servers[7].restart();
        comes_to_rest(&servers, &[250; 8], &runner).await;
        assert!(spread(&counts(&servers)) <= 2);
        assert!(runner.moves() <= 275, "{}", runner.moves());
    });
}

#[test]
fn a_fourth_server_takes_its_share_with_no_needless_move_and_no_request_fails() {
    on_a_lan(async |cluster| {
        let mut servers = cluster.servers(3, cluster.settings()).await;
        let runner = runner(&cluster, 300, 1);
        assert_eq!(cluster.settles(&servers, 300).await, [100; 3]);

        servers.push(cluster.server(cluster.settings()).await);
        comes_to_rest(&servers, &[75; 4], &runner).await;
        runner.finish_unharmed().await;
        assert!(runner.moves() <= 77 && runner.failovers().is_empty(), "{}", runner.moves());
    });
}

/// The sessions that have moved to it are then in no record, and the fleet seems to have fewer than it has.
#[test]
fn nobody_sheds_below_its_share_while_a_newcomers_count_is_late() {
    with_seeds(0..6, Network::LAN, async |cluster| {
        let mut servers = cluster.servers(3, cluster.settings()).await;
        let runner = runner(&cluster, 300, 0);
        cluster.settles(&servers, 300).await;
        sleep(ms(3000)).await;

        servers.push(cluster.server(cluster.settings()).await);
        eventually("the first move", || runner.moves() > 0).await;
        cluster.world.partition(servers[3].ip, cluster.zk.ip, Partition::Outbound);
        for tick in 0..300 {
            // For less time than there is between two reviews.
            if tick == 35 {
                cluster.world.heal(servers[3].ip, cluster.zk.ip);
            }
            sleep(ms(20)).await;
            assert!(
                servers[..3].iter().all(|server| server.count() >= 75),
                "{:?}",
                counts(&servers)
            );
        }
        assert!(spread(&counts(&servers)) <= 2, "{:?}", counts(&servers));
    });
}

/// Its sessions stand in line for longer than a server counts on an offer, and must not act on one after that.
#[test]
fn a_starved_client_makes_no_needless_move() {
    on_a_lan(async |cluster| {
        let mut servers = cluster.servers(3, cluster.settings()).await;
        let runner = runner(&cluster, 600, 0);
        assert_eq!(cluster.settles(&servers, 600).await, [200; 3]);

        runner.starve(ms(150));
        servers.push(cluster.server(cluster.settings()).await);
        sleep(ms(25_000)).await;
        runner.resume();
        comes_to_rest(&servers, &[150; 4], &runner).await;
        assert!(runner.moves() <= 165 && runner.failovers().is_empty(), "{}", runner.moves());
    });
}

#[test]
fn shares_follow_the_weights_and_caps_that_are_set_live() {
    on_a_lan(async |cluster| {
        let mut servers = Vec::new();
        for weight in [1, 2, 5] {
            servers.push(
                cluster.server(cluster.settings().weight(NonZeroU32::new(weight).unwrap())).await,
            );
        }
        let runner = runner(&cluster, 320, 1);
        assert_eq!(cluster.settles(&servers, 320).await, [40, 80, 200]);

        cluster.set(Some(&servers[2]), "weight", "1").await;
        comes_to_rest(&servers, &[80, 160, 80], &runner).await;
        cluster.set(None, "max-connections", "120").await;
        comes_to_rest(&servers, &[100, 120, 100], &runner).await;
        assert_eq!(servers[1].count(), 120);
        runner.finish_unharmed().await;
    });
}

#[test]
fn nothing_moves_while_rebalancing_is_off_or_zookeeper_is_away() {
    on_a_lan(async |cluster| {
        let mut servers =
            cluster.servers(1, cluster.settings().rebalance(false).rebalance_rate(5.0)).await;
        let runner = runner(&cluster, 100, 1);
        cluster.settles(&servers, 100).await;
        servers.push(cluster.server(cluster.settings()).await);
        sleep(QUIET).await;
        assert_eq!(runner.moves(), 0);

        cluster.set(None, "rebalance", "on").await;
        eventually("a move", || runner.moves() > 0).await;
        cluster.zk.kill();
        // The plan of the last review runs out.
        sleep(ms(2000)).await;
        let moves = runner.moves();
        sleep(QUIET).await;
        assert!(runner.moves() == moves && moves < 40, "{moves}, then {}", runner.moves());

        cluster.restart_zookeeper();
        cluster.set(None, "rebalance-rate", "100").await;
        comes_to_rest(&servers, &[50, 50], &runner).await;
        runner.finish_unharmed().await;
    });
}

#[test]
fn peers_that_are_listed_but_take_no_sessions_keep_no_real_one_from_filling() {
    on_a_lan(async |cluster| {
        let mut servers = cluster.servers(2, cluster.settings()).await;
        let runner = runner(&cluster, 120, 5);
        cluster.settles(&servers, 120).await;

        let refuses = cluster.host("refuses");
        let silent = cluster.host("silent");
        cluster.world.partition(silent.ip, runner.ip, Partition::Both);
        let session = ZooKeeper::open(cluster.service().zookeeper().clone());
        let zk = session.connected().await;
        for ip in [refuses.ip, silent.ip] {
            let record =
                serde_json::json!({ "address": ip, "port": 1, "zklb": { "protocol": "zklb/1" } });
            let path = format!("{}/{ip}", Cluster::FOLDER);
            zk.create(&path, record.to_string().as_bytes(), CreateMode::Persistent).await.unwrap();
        }
        servers.push(cluster.server(cluster.settings()).await);
        comes_to_rest(&servers, &[40; 3], &runner).await;
        runner.finish_unharmed().await;
        assert!(runner.moves() <= 44, "{}", runner.moves());
    });
}

#[test]
fn a_slow_start_gives_a_new_server_its_share_by_degrees() {
    on_a_lan(async |cluster| {
        let mut servers = cluster.servers(1, cluster.settings()).await;
        let first = runner(&cluster, 220, 1);
        cluster.settles(&servers, 220).await;

        // At a tenth of its weight, it gets neither its whole share nor all the new sessions.
        servers.push(cluster.server(cluster.settings().slow_start(Duration::from_hours(24))).await);
        comes_to_rest(&servers, &[200, 20], &first).await;
        let newcomers = runner(&cluster, 110, 0);
        assert!(cluster.settles(&servers, 330).await[1].abs_diff(30) <= 2);
        newcomers.kill();

        servers[1].kill();
        servers[1] = cluster.server(cluster.settings().slow_start(ms(3000))).await;
        comes_to_rest(&servers, &[110, 110], &first).await;
    });
}
