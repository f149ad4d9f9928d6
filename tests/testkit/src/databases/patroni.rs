//! Debian's Patroni, which keeps its state in the tests' ZooKeeper.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;
use zklb_localzk::free_port;

use super::postgres::{SETTINGS, unprivileged};
use crate::http::get;
use crate::product::cluster::Cluster;
use crate::system::process::Process;
use crate::tools::program::postgres_folder;
use crate::wait::eventually;

/// One member of a Patroni cluster, with its PostgreSQL.
pub struct Patroni {
    /// PostgreSQL's port.
    pub port: u16,
    /// The port of its REST API.
    pub api: u16,
    process: Process,
    folder: TempDir,
}

impl Patroni {
    /// Starts a primary, and then a replica of it. Their cluster has the name of the service.
    pub async fn pair(cluster: &Cluster) -> [Self; 2] {
        [Self::start(cluster, "primary").await, Self::start(cluster, "replica").await]
    }

    async fn start(cluster: &Cluster, role: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let port = free_port().unwrap();
        let api = free_port().unwrap();
        let addresses = |port| json!({"listen": format!("127.0.0.1:{port}"), "connect_address": format!("127.0.0.1:{port}")});
        let mut postgresql = addresses(port);
        postgresql["data_dir"] = json!(folder.path().join("data"));
        postgresql["pgpass"] = json!(folder.path().join("pgpass"));
        postgresql["bin_dir"] = json!(postgres_folder());
        postgresql["parameters"] = Value::from_iter(SETTINGS);
        postgresql["basebackup"] = json!(["no-sync", {"checkpoint": "fast"}]);
        postgresql["authentication"] =
            json!({"superuser": {"username": "postgres"}, "replication": {"username": "postgres"}});
        let config = json!({
            "scope": cluster.name,
            "name": format!("node-{port}"),
            "restapi": addresses(api),
            "zookeeper": {"hosts": [cluster.zk]},
            "bootstrap": {"dcs": {"loop_wait": 2, "ttl": 30}, "initdb": ["no-sync", "no-locale", {"auth": "trust"}]},
            "postgresql": postgresql,
        });
        fs::write(folder.path().join("patroni.yml"), config.to_string()).unwrap();
        let process = Process::spawn(unprivileged("patroni", folder.path()).arg("patroni.yml"));
        let member = Self { port, api, process, folder };
        member.becomes(role).await;
        member
    }

    /// Waits until its API says that it is the `primary`, or a `replica`, and until its cluster knows that it runs.
    pub async fn becomes(&self, role: &str) {
        let name = format!("node-{}", self.port);
        eventually(&format!("a Patroni {role}"), async || {
            if tokio::net::TcpStream::connect(("127.0.0.1", self.api)).await.is_err() {
                return false;
            }
            let cluster: Value = get(self.api, "/cluster").await.1.parse().unwrap_or_default();
            let mut members = cluster["members"].as_array().into_iter().flatten();
            get(self.api, &format!("/{role}")).await.0 == 200
                && members.any(|it| it["name"] == name && it["state"] == "running")
        })
        .await;
    }

    /// Its file of settings, for `patronictl -c`.
    pub fn config(&self) -> PathBuf {
        self.folder.path().join("patroni.yml")
    }
}

/// PostgreSQL would outlive a Patroni that is killed.
impl Drop for Patroni {
    fn drop(&mut self) {
        self.process.stop_within_seconds(Signal::TERM);
    }
}
