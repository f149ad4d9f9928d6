//! ZooKeeper is never on the data path.

use std::time::Duration;

use tokio::time::sleep;
use zklb_client::{Client, Session};
use zklb_localzk::{Node, free_port};
use zklb_testkit::{Cluster, Fault, Proxy, Runner, WorkServer, eventually, eventually_eq, spread};

const SESSION_TIMEOUT: Duration = Duration::from_secs(2);

/// Three servers under load from a runner, and a library client that has read the directory.
struct Fixture {
    cluster: Cluster,
    servers: Vec<WorkServer>,
    runner: Runner,
    client: Client,
    sessions: Vec<Session>,
}

impl Fixture {
    async fn start(mut cluster: Cluster) -> Self {
        cluster.session_timeout = "2s";
        let servers = cluster.servers(3).await;
        // The runner may ask a node that has yet to hear of the last server.
        let runner = cluster.runner(30, "--rate 10");
        runner.landed().await;
        eventually("a level cluster", async || spread(&cluster.settles(&servers, 30).await) <= 2)
            .await;
        let client = Client::new(cluster.service().session_timeout(SESSION_TIMEOUT));
        eventually_eq("the directory", 3, async || client.sessions_by_server().len()).await;
        Self { cluster, servers, runner, client, sessions: Vec::new() }
    }

    async fn new_sessions_open(&mut self) {
        for _ in 0..6 {
            let session = self.client.connect().await.unwrap();
            assert_eq!(session.call("hello").await.unwrap(), "hello");
            self.sessions.push(session);
        }
    }

    async fn failover_and_new_sessions_work(&mut self) {
        assert!(self.runner.failovers().is_empty());
        let orphans = self.servers.pop().unwrap().count().await;
        assert!(orphans > 0);
        self.runner.fails_over(orphans as usize).await;
        self.new_sessions_open().await;
    }

    /// Everything registers again, and the clients hear of a server that joins afterwards.
    async fn recovers(mut self) {
        self.cluster.ensemble.revive().await.unwrap();
        self.servers.push(self.cluster.server("").await);
        self.cluster.settles(&self.servers, 30 + self.sessions.len() as u32).await;
        let joined = self.servers.last().unwrap().address();
        self.runner.prints(&format!("{joined}=")).await;
        let is_known =
            async || self.client.sessions_by_server().iter().any(|(at, _)| *at == joined);
        eventually("the client to hear of it", is_known).await;
        self.runner.finish_unharmed().await;
    }
}

#[tokio::test]
async fn the_death_of_zookeepers_leader_fails_nothing() {
    let mut fixture = Fixture::start(Cluster::start(3).await).await;
    fixture.cluster.kill_leader().await;
    fixture.failover_and_new_sessions_work().await;
    fixture.recovers().await;
}

#[tokio::test]
async fn a_lost_quorum_fails_nothing() {
    let mut fixture = Fixture::start(Cluster::start(3).await).await;
    fixture.cluster.ensemble.nodes_mut()[1..].iter_mut().for_each(Node::kill);
    sleep(SESSION_TIMEOUT * 2).await;
    fixture.failover_and_new_sessions_work().await;
    fixture.recovers().await;
}

#[tokio::test]
async fn when_every_servers_session_expires_the_empty_list_stops_nothing() {
    let mut cluster = Cluster::start(1).await;
    let proxy = Proxy::start(cluster.ensemble.nodes()[0].port());
    let mut servers = Vec::new();
    for _ in 0..3 {
        servers
            .push(cluster.server(&format!("--zk {} --session-timeout 2s", proxy.address())).await);
    }
    cluster.session_timeout = "2s";
    let runner = cluster.runner(30, "--rate 10");
    runner.landed().await;
    let client = Client::new(cluster.service());
    eventually_eq("the directory", 3, async || client.sessions_by_server().len()).await;

    proxy.set(Fault::BlackHole);
    eventually_eq("the directory", 0, async || client.sessions_by_server().len()).await;
    let mut fixture = Fixture { cluster, servers, runner, client, sessions: Vec::new() };
    fixture.new_sessions_open().await;
    assert!(fixture.runner.failovers().is_empty());
    proxy.set(Fault::None);
    fixture.recovers().await;
}

#[tokio::test]
async fn a_server_that_starts_before_zookeeper_serves_and_registers_later() {
    let mut cluster = Cluster::start(1).await;
    cluster.ensemble.nodes_mut()[0].kill();
    let server = cluster.server_on(free_port().unwrap(), "").await;
    server.logs(&format!("waiting for ZooKeeper at {}", cluster.zk)).await;
    let session = Client::new(vec![server.address()]).connect().await.unwrap();
    assert_eq!(session.call("early").await.unwrap(), "early");

    let waiting = cluster.runner(2, "--rate 0");
    waiting.logs("waiting for ZooKeeper").await;
    cluster.ensemble.revive().await.unwrap();
    waiting.landed().await;
    cluster.settles(&[server], 3).await;
}
