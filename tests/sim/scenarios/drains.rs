//! Drains by order, and at a stop.

use tokio::time::{Instant, sleep};
use zklb_client::Client;
use zklb_registry::{Drain, DrainOrder, Folder, Registry};
use zklb_sim::{Runner, eventually};

use crate::{QUIET, ms, on_a_lan};

#[test]
fn a_drain_keeps_its_pace_and_nothing_moves_once_it_is_withdrawn() {
    on_a_lan(async |cluster| {
        let mut servers = cluster.servers(1, cluster.settings().rebalance(false)).await;
        let runner = Runner::start(&cluster, Client::builder(cluster.service()), 200, 1);
        cluster.settles(&servers, 200).await;
        let registry = Registry::open(cluster.service());
        let drain =
            Drain::of(&registry, &Folder::new(&registry).read().await.unwrap().entries()[0].id)
                .unwrap();
        servers.push(cluster.server(cluster.settings().rebalance(false)).await);

        let began = Instant::now();
        drain.order(DrainOrder::new(Some(20.0))).await.unwrap();
        eventually("half of them to go", || servers[0].count() <= 100).await;
        assert!((4.9..5.2).contains(&began.elapsed().as_secs_f64()), "{:?}", began.elapsed());
        drain.withdraw().await.unwrap();
        let stayed = cluster.settles(&servers, 200).await[0];

        let _newcomer = Runner::start(&cluster, Client::builder(vec![servers[0].address()]), 1, 0);
        sleep(QUIET).await;
        assert_eq!(servers[0].count(), stayed + 1);
        runner.finish_unharmed().await;
    });
}

#[test]
fn sessions_that_cannot_move_hold_no_others_back() {
    on_a_lan(async |cluster| {
        let old = cluster.server(cluster.settings()).await;
        Runner::start(&cluster, Client::builder(vec![old.address()]), 600, 0).landed().await;
        let runner = Runner::start(&cluster, Client::builder(cluster.service()), 50, 1);
        old.holds(650).await;
        let new = cluster.server(cluster.settings().rebalance(false)).await;
        new.holds(50).await;

        // Back again, and then away from a server that has only seconds left.
        new.stop();
        new.exit().await;
        cluster.set(None, "rebalance", "off").await;
        let new = cluster.server(cluster.settings()).await;
        old.stop();
        old.exit().await;
        new.holds(50).await;
        assert_eq!(runner.failovers(), [], "a session broke before it had moved");
        runner.finish_unharmed().await;
    });
}

/// Each stop comes while the servers are still levelling after the one before, so that offers are open.
#[test]
fn a_rolling_restart_moves_every_session_and_dismisses_none() {
    on_a_lan(async |cluster| {
        let servers = cluster.servers(4, cluster.settings()).await;
        let runner = Runner::start(&cluster, Client::builder(cluster.service()), 100, 5);
        cluster.settles(&servers, 100).await;
        runner.starve(ms(fastrand::u64(1..40)));
        for server in &servers {
            server.stop();
            server.exit().await;
            server.restart();
            eventually("it to refill", || server.count() >= 20).await;
        }
        assert_eq!(runner.failovers(), []);
    });
}
