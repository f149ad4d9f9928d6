//! Servers that die, freeze or stop.

use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::time::sleep;
use turmoil::net::TcpListener;
use zklb_client::{CallError, Client, ConnectError, Loss, Request};
use zklb_server::Server;
use zklb_sim::{Cluster, Network, Runner, in_time};

use crate::{QUIET, ms, on_a_lan, with_seeds};

#[test]
fn a_frozen_server_is_left_and_nobody_goes_back_until_it_answers() {
    on_a_lan(async |cluster| {
        // ZooKeeper never notices, and rebalancing does not refill it.
        let service = cluster.service().session_timeout(Duration::from_hours(1));
        let servers =
            cluster.servers(3, Server::builder().register(service).rebalance(false)).await;
        let settings = Client::builder(cluster.service()).heartbeat(ms(300));
        let runner = Runner::sending(&cluster, settings, 300, 2, Request::idempotent("ping"));
        let frozen = &servers[2];
        let orphans = cluster.settles(&servers, 300).await[2];

        frozen.pause();
        runner.fails_over(orphans).await;
        sleep(QUIET).await;
        let failovers = runner.failovers();
        assert_eq!(failovers.len(), orphans as usize);
        assert!(
            failovers
                .iter()
                .all(|(cause, to)| matches!(cause, Loss::Silent(_)) && *to != frozen.address())
        );

        // A process that has never met it finds it listed, and the least loaded.
        let newcomer = Client::new(cluster.service());
        let mut sessions = Vec::new();
        for _ in 0..10 {
            sessions.push(newcomer.connect().await.unwrap());
        }
        assert!(sessions.iter().all(|session| session.server() != Some(frozen.address())));

        frozen.resume();
        frozen.holds(0).await;
        let returns =
            async { while newcomer.connect().await.unwrap().server() != Some(frozen.address()) {} };
        in_time("a new session to land on it", returns).await;
        runner.finish_unharmed().await;
    });
}

#[test]
fn with_every_server_stopped_calls_say_so_and_old_addresses_are_left_alone() {
    on_a_lan(async |cluster| {
        let server = cluster.server(cluster.settings()).await;
        let session = Client::builder(cluster.service())
            .connect_timeout(ms(1000))
            .build()
            .connect()
            .await
            .unwrap();
        server.stop();
        server.exit().await;
        let error = session.call("x").await.unwrap_err();
        assert!(matches!(error, CallError::Unavailable(ConnectError::NoServers { .. })), "{error}");

        server.start(async {
            let old_address =
                TcpListener::bind((Ipv4Addr::UNSPECIFIED, Cluster::PORT)).await.unwrap();
            panic!("the old address was dialled from {}", old_address.accept().await.unwrap().1);
        });
        sleep(QUIET).await;
        cluster.server(cluster.settings()).await.holds(1).await;
        assert_eq!(session.call("x").await.unwrap(), "x");
    });
}

#[test]
fn standing_in_line_on_a_slow_network_fails_no_request() {
    with_seeds(0..3, Network { latency: ms(50), ..Network::LAN }, async |cluster| {
        let servers = cluster.servers(2, cluster.settings()).await;
        let settings = Client::builder(Vec::from_iter(servers.iter().map(|it| it.address())));
        let runner = Runner::sending(
            &cluster,
            settings.connect_timeout(ms(500)),
            300,
            1,
            Request::idempotent("ping"),
        );
        runner.landed().await;

        servers[1].kill();
        servers[0].holds(300).await;
        runner.finish_unharmed().await;
    });
}
