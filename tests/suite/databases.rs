//! PostgreSQL and Redis behind listeners: their sessions move, and follow their primary.

mod differential;
mod logins;
mod postgres;
mod redis;
mod roles;
mod switchovers;

use futures_util::future::join_all;
use serde_json::Value;
use zklb_localzk::free_port;
use zklb_testkit::{Cluster, Process, Upgradable, eventually, eventually_eq};

/// The tests starve each other, and a check that is late would take a server down.
const CHECKS: &str = "--check-interval 200ms --check-timeout 20s";

/// Starts an observer for each of `ports`.
async fn observe(cluster: &Cluster, protocol: &str, ports: &[u16], flags: &str) -> Vec<Process> {
    let flags = format!("--protocol {protocol} {CHECKS} {flags}");
    join_all(ports.iter().map(|port| cluster.observe(*port, &flags))).await
}

/// Waits until `zklb status` gives the server on `port` this `role`.
async fn has_role(cluster: &Cluster, port: u16, role: &str) {
    eventually_eq("a server's role", role, async || {
        let records = cluster.records().await;
        let record = records
            .iter()
            .find(|(record, _)| record["port"] == port && record["zklb"]["state"] != "down");
        let replication =
            record.map(|(record, _)| record["zklb"]["replication"].clone()).unwrap_or_default();
        let role = replication["role"].as_str().unwrap_or_default();
        if replication["lagging"] == true { "lagging" } else { role }.to_owned()
    })
    .await;
}

/// A listener with a control socket.
struct Listener<'a> {
    port: u16,
    process: Upgradable<'a>,
    cluster: &'a Cluster,
}

impl<'a> Listener<'a> {
    async fn start(cluster: &'a Cluster, protocol: &str, flags: &str) -> Self {
        let port = free_port().unwrap();
        let flags = format!("--listen {port} --protocol {protocol} {flags}");
        let process = Upgradable::start(cluster, "client-runner", &flags).await;
        process.logs("registered as").await;
        Self { port, process, cluster }
    }

    /// What `zklb connections` lists.
    async fn connections(&self) -> Vec<Value> {
        let command = format!("connections --json --control {}", self.process.control().display());
        self.cluster
            .zklb(&command)
            .await
            .unwrap()
            .lines()
            .map(|line| line.parse().unwrap())
            .collect()
    }

    /// Waits until the connection of `client` is listed with a `key` whose text contains `text`.
    async fn shows(&self, client: &str, key: &str, text: &str) {
        eventually_eq(&format!("the {key} of a connection"), text, async || {
            let connections = self.connections().await;
            let own = connections.iter().find(|it| it["client"] == client);
            let shown = own.and_then(|it| it[key].as_str()).unwrap_or_default();
            if shown.contains(text) { text } else { shown }.to_owned()
        })
        .await;
    }

    async fn moves(&self, client: &str, port: u16) {
        self.shows(client, "server", &format!(":{port}")).await;
    }

    async fn pins(&self, client: &str, reason: &str) {
        self.shows(client, "pinned", reason).await;
    }
}

async fn drain(cluster: &Cluster, port: u16) {
    cluster.zklb(&format!("drain 127.0.0.1:{port}")).await.unwrap();
}

async fn undrain(cluster: &Cluster, port: u16) {
    cluster.zklb(&format!("undrain 127.0.0.1:{port}")).await.unwrap();
}

/// Runs `zklb rollout` over two replicas, each of which `restart` restarts.
async fn roll_out(cluster: &Cluster, mut restart: impl AsyncFnMut(u16)) {
    let script = r#"echo "restart $ZKLB_SERVER"; read done"#;
    let mut rollout = Process::spawn(cluster.command("zklb", "rollout -- sh -c").arg(script));
    for turn in 0..2 {
        let server = || {
            rollout
                .stdout()
                .lines()
                .filter_map(|it| it.strip_prefix("restart 127.0.0.1:")?.parse().ok())
                .nth(turn)
        };
        eventually("the next turn", async || server().is_some()).await;
        restart(server().unwrap()).await;
        rollout.write("\n");
    }
    rollout.prints("deployed 2 servers").await;
    assert!(rollout.exit().await.success());
    assert!(rollout.stderr().contains("which is the primary"));
}

/// Waits until the two `replicas` have `total` connections between them, and differ by two at most.
async fn level(cluster: &Cluster, replicas: [u16; 2], total: u32) {
    eventually_eq("level replicas", "level", async || {
        let published = cluster.published().await;
        let [one, other] =
            replicas.map(|port| published.iter().find(|it| it.0 == port).map_or(0, |it| it.1));
        if one + other == total && one.abs_diff(other) <= 2 {
            "level".into()
        } else {
            format!("{published:?}")
        }
    })
    .await;
}
