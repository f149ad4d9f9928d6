//! What clients ask of ZooKeeper, and what they do without it.

use tokio::time::sleep;
use zklb_client::Client;
use zklb_sim::{Runner, eventually, eventually_eq};

use crate::{QUIET, ms, on_a_lan};

#[test]
fn clients_that_only_hold_sessions_read_nothing() {
    on_a_lan(async |cluster| {
        let servers = cluster.servers(2, cluster.settings().rebalance(false)).await;
        let runner = |sessions, rate| {
            Runner::start(&cluster, Client::builder(cluster.service()), sessions, rate)
        };
        let _holders = [(); 4].map(|()| runner(10, 10));
        cluster.settles(&servers, 40).await;
        let reads = || cluster.model.statistics().reads;
        let before = reads();
        sleep(QUIET).await;
        assert_eq!(reads(), before);

        // Nor do they read when counters change.
        let _session = Client::new(vec![servers[0].address()]).connect().await.unwrap();
        sleep(QUIET).await;
        assert_eq!(reads(), before);

        let _picker = runner(1, 0);
        eventually("a client with a pick to read", || reads() > before).await;
    });
}

#[test]
fn ten_session_timeouts_without_zookeeper_fail_nothing() {
    on_a_lan(async |cluster| {
        let mut servers = cluster.servers(3, cluster.settings()).await;
        let settings = Client::builder(cluster.service());
        let ping = zklb_client::Request::idempotent("ping");
        let runner = Runner::sending(&cluster, settings, 30, 10, ping);
        let orphans = cluster.settles(&servers, 30).await[2];
        let client = Client::new(cluster.service());
        eventually_eq("the directory", 3, || client.sessions_by_server().len()).await;

        cluster.zk.kill();
        sleep(ms(6000) * 10).await;
        assert_eq!(runner.failovers(), []);
        servers.pop().unwrap().kill();
        runner.fails_over(orphans).await;
        let mut sessions = Vec::new();
        for _ in 0..6 {
            sessions.push(client.connect().await.unwrap());
            assert_eq!(sessions.last().unwrap().call("hello").await.unwrap(), "hello");
        }

        // Everything registers again, and the clients hear of a server that joins afterwards.
        cluster.restart_zookeeper();
        servers.push(cluster.server(cluster.settings()).await);
        let is_known =
            || client.sessions_by_server().iter().any(|(at, _)| *at == servers[2].address());
        eventually("the client to hear of it", is_known).await;
        eventually("the runner to use it", || runner.moves() > 0 && servers[2].count() > 6).await;
        cluster.settles(&servers, 36).await;
        runner.finish_unharmed().await;
    });
}
