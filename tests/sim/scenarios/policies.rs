//! Sessions that rebalancing must leave where they are.

use std::num::NonZeroU32;

use futures_util::future::{join_all, try_join_all};
use tokio::time::sleep;
use zklb_client::{Client, Policy};
use zklb_sim::{Network, Runner, eventually, spread};

use crate::{QUIET, ms, on_a_lan, with_seeds};

#[test]
fn round_robin_follows_weights_and_is_rebalanced_only_once_the_policy_changes() {
    on_a_lan(async |cluster| {
        let weighing =
            |weight| cluster.server(cluster.settings().weight(NonZeroU32::new(weight).unwrap()));
        let mut servers = vec![weighing(1).await, weighing(3).await];
        let runner = Runner::start(
            &cluster,
            Client::builder(cluster.service()).policy(Policy::RoundRobin),
            80,
            1,
        );
        assert_eq!(cluster.settles(&servers, 80).await, [20, 60]);

        servers.push(weighing(4).await);
        sleep(QUIET).await;
        assert_eq!((servers[2].count(), runner.moves()), (0, 0));
        cluster.set(None, "policy", "least_conn").await;
        eventually("its share", || servers[2].count() >= 38).await;
        runner.finish_unharmed().await;
    });
}

#[test]
fn sessions_that_have_returned_to_their_zone_stay_there_and_draw_no_others() {
    on_a_lan(async |cluster| {
        let client = |zone| Client::builder(cluster.service()).zone(zone);
        let abroad = cluster.server(cluster.settings().zone("b")).await;
        let _locals = Runner::start(&cluster, client("b"), 100, 0);
        let runner = Runner::start(&cluster, client("a"), 40, 5);
        abroad.holds(140).await;

        let home = cluster.server(cluster.settings().zone("a")).await;
        home.holds(40).await;
        sleep(QUIET).await;
        assert_eq!((home.count(), abroad.count()), (40, 100));
        runner.finish_unharmed().await;
    });
}

#[test]
fn a_hot_key_fills_its_first_servers_to_the_bound_when_several_processes_bring_it_at_once() {
    with_seeds(0..12, Network::LAN, async |cluster| {
        let servers = cluster.servers(4, cluster.settings()).await;
        let bring = async || {
            let settings = Client::builder(cluster.service()).policy(Policy::Hash).hash_bound(1.25);
            let client = settings.build().with_key("hot");
            sleep(ms(fastrand::u64(..20))).await;
            try_join_all((0..100).map(|_| client.connect())).await.unwrap()
        };
        let _sessions = join_all([(); 4].map(|()| bring())).await;
        let counts = cluster.settles(&servers, 400).await;
        assert!(counts.iter().all(|count| *count <= 125) && spread(&counts) > 70, "{counts:?}");
    });
}
