//! After a reconnect, everything goes by what ZooKeeper says now.

use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};
use zklb_election::{Config, Locks};
use zklb_sim::{Cluster, Partition, eventually, eventually_eq, in_time};

use crate::{QUIET, ms, on_a_lan};

fn locks(cluster: &Cluster, session_timeout: Duration) -> Locks {
    let config = Config::new(cluster.connect_string().parse().unwrap());
    Locks::open(config.session_timeout(session_timeout))
}

fn contenders(cluster: &Cluster, path: &str) -> Vec<String> {
    cluster.model.peek_children(path).into_iter().map(|id| String::from_utf8(id).unwrap()).collect()
}

async fn restart_zookeeper(cluster: &Cluster, meanwhile: impl FnOnce()) {
    cluster.zk.kill();
    sleep(ms(10)).await;
    meanwhile();
    cluster.restart_zookeeper();
}

/// The holder is cut off at each step of its reconnect, the one at which only the answer is lost included.
#[test]
fn a_lease_follows_a_timeout_that_a_restart_has_shortened() {
    for cut_after in (0..120).step_by(2).chain([5000]) {
        zklb_sim::simulate(0, zklb_sim::Network::LAN, async move |world| {
            let cluster = Cluster::start(world);
            let guard = locks(&cluster, ms(24_000)).mutex("/m").unwrap().lock().await.unwrap();
            sleep(ms(1500)).await;
            restart_zookeeper(&cluster, || cluster.model.set_max_timeout(ms(7000))).await;
            sleep(ms(cut_after)).await;
            assert!(guard.is_held());

            cluster.world.partition(cluster.world.own_ip, cluster.zk.ip, Partition::Both);
            in_time("the loss", guard.lost()).await;
            assert_eq!(contenders(&cluster, "/m").len(), 1, "cut off after {cut_after} ms");
        });
    }
}

#[test]
fn nodes_that_a_restore_brings_back_are_removed_and_those_in_use_are_not() {
    on_a_lan(async |cluster| {
        let locks = locks(&cluster, ms(6000));
        let lock = async |path| locks.mutex(path).unwrap().lock().await.unwrap();
        let kept = lock("/kept").await;
        let released = lock("/released").await;
        let restore = cluster.model.back_up();
        released.release().await.unwrap();
        let too_new = lock("/new").await;

        restart_zookeeper(&cluster, restore).await;
        in_time("the loss", too_new.lost()).await;
        eventually("the old node to go", || contenders(&cluster, "/released").is_empty()).await;
        sleep(QUIET).await;
        assert!(kept.is_held() && contenders(&cluster, "/kept").len() == 1);
    });
}

#[test]
fn a_waiter_whose_node_a_restore_has_taken_stands_in_line_again_at_once() {
    on_a_lan(async |cluster| {
        let mutex = || locks(&cluster, ms(6000)).mutex("/m").unwrap();
        let holder = mutex().lock().await.unwrap();
        let second = mutex();
        let restore = cluster.model.back_up();
        let waiter = spawn_local(async move { second.lock().await.unwrap() });
        eventually_eq("the queue", 2, || contenders(&cluster, "/m").len()).await;

        restart_zookeeper(&cluster, restore).await;
        eventually_eq("the queue", 2, || contenders(&cluster, "/m").len()).await;
        assert!(holder.is_held() && !waiter.is_finished());
        drop(holder);
        in_time("the waiter", waiter).await.unwrap().release().await.unwrap();
    });
}

#[test]
fn records_and_settings_follow_a_restore() {
    on_a_lan(async |cluster| {
        let mut servers = vec![cluster.server(cluster.settings()).await];
        let restore = cluster.model.back_up();
        servers.push(cluster.server(cluster.settings()).await);
        let runner = zklb_sim::Runner::start(
            &cluster,
            zklb_client::Client::builder(cluster.service()),
            10,
            1,
        );
        cluster.settles(&servers, 10).await;
        cluster.set(Some(&servers[0]), "weight", "9").await;
        eventually("the weight to tell", || servers[0].count() > 7).await;

        restart_zookeeper(&cluster, restore).await;
        eventually("the weight to be forgotten", || servers[0].count() < 7).await;
        cluster.settles(&servers, 10).await;
        runner.finish_unharmed().await;
    });
}

#[test]
fn a_holder_whose_machine_was_suspended_is_woken_by_the_loss() {
    on_a_lan(async |cluster| {
        let guard = locks(&cluster, ms(60_000)).mutex("/m").unwrap().lock().await.unwrap();
        cluster.zk.pause();
        spawn_local(async {
            sleep(ms(500)).await;
            zklb_net::sys::suspend(ms(60_000));
        });
        let began = Instant::now();
        guard.lost().await;
        assert!(began.elapsed() < ms(700), "{:?}", began.elapsed());
    });
}

#[test]
fn a_session_outlasts_any_outage_that_is_shorter_than_its_timeout() {
    on_a_lan(async |cluster| {
        let server = cluster
            .server(cluster.settings().register(cluster.service().session_timeout(ms(10_000))))
            .await;
        cluster.world.partition(server.ip, cluster.zk.ip, Partition::Reject);
        sleep(ms(7000)).await;
        cluster.world.heal(server.ip, cluster.zk.ip);
        let healed = Instant::now();
        while healed.elapsed() < QUIET {
            assert_eq!(cluster.published(&server), [0]);
            sleep(ms(20)).await;
        }
    });
}

#[test]
fn an_ensemble_that_drops_every_connection_at_once_is_not_hammered() {
    on_a_lan(async |cluster| {
        let _locks = locks(&cluster, ms(6000));
        let began = Instant::now();
        while began.elapsed() < QUIET {
            sleep(ms(20)).await;
            cluster.restart_zookeeper();
        }
        let connects = cluster.model.statistics().connects;
        assert!((5..50).contains(&connects), "{connects}");
    });
}
