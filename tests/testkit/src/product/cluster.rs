//! A real ensemble, and the real binaries pointed at it.

use std::ops::{Deref, DerefMut};
use std::process::Command;
use std::sync::{Arc, Weak};

use serde_json::Value;
use tokio::sync::Mutex;
use zklb_client::Service;
use zklb_localzk::{Ensemble, Mode, free_port};
use zklb_lock::Locks;
use zklb_registry::{Directory, Registry};
use zklb_zk::{Config, CreateMode, Error, Stat, ZooKeeper};

use crate::product::class_archive;
use crate::product::listener_process::ListenerProcess;
use crate::product::runner::Runner;
use crate::product::work_server::WorkServer;
use crate::system::process::{Process, binary, build_binaries};
use crate::wait::{eventually, eventually_eq, in_time};

/// An ensemble and one service on it.
pub struct Cluster {
    /// The nodes, to kill and revive.
    pub ensemble: Nodes,
    /// The service's name. It is unique, so that no client of one test is admitted by a server of another.
    pub name: String,
    /// What the binaries get as `--zk`.
    pub zk: String,
    /// What the binaries get as `--session-timeout`.
    pub session_timeout: &'static str,
    observer: ZooKeeper,
    /// The chroot of `zk`, which is empty for most clusters.
    root: String,
}

/// A cluster's ensemble, which it can change unless it is [shared](Cluster::shared).
pub struct Nodes(Arc<Ensemble>);

impl Deref for Nodes {
    type Target = Ensemble;

    fn deref(&self) -> &Ensemble {
        &self.0
    }
}

impl DerefMut for Nodes {
    fn deref_mut(&mut self) -> &mut Ensemble {
        Arc::get_mut(&mut self.0).expect("a test that stops ZooKeeper needs one of its own")
    }
}

async fn start(nodes: usize) -> Ensemble {
    build_binaries();
    let options = class_archive::java_options().await;
    let ensemble = Ensemble::start_with(nodes, "", &options.each_ref().map(String::as_str)).await;
    ensemble.unwrap_or_else(|error| panic!("{error}"))
}

impl Cluster {
    /// Starts an ensemble of `nodes`.
    pub async fn start(nodes: usize) -> Self {
        Self::on(start(nodes).await)
    }

    /// Shares one node with the other tests that run now, which spares each the start of a JVM. This is for a
    /// test that sees and touches only its own service.
    pub async fn shared() -> Self {
        static RUNNING: Mutex<Weak<Ensemble>> = Mutex::const_new(Weak::new());
        let mut running = RUNNING.lock().await;
        let ensemble = match running.upgrade() {
            Some(ensemble) => ensemble,
            None => Arc::new(start(1).await),
        };
        *running = Arc::downgrade(&ensemble);
        Self::with(Nodes(ensemble))
    }

    /// Shares a node as [`Self::shared`] does, but under a chroot of its own. This is for a test that needs an empty
    /// tree or fixed paths, and neither stops ZooKeeper, reads its metrics nor uses [`Self::observer`].
    pub async fn chrooted() -> Self {
        let mut cluster = Self::shared().await;
        cluster.root = format!("/root-of-{}", cluster.name);
        cluster.zk += &cluster.root;
        cluster
    }

    /// Takes an ensemble that runs.
    pub fn on(ensemble: Ensemble) -> Self {
        Self::with(Nodes(ensemble.into()))
    }

    fn with(ensemble: Nodes) -> Self {
        let zk = ensemble.connect_string();
        let observer = ZooKeeper::open(Config::new(zk.parse().unwrap()));
        let name = format!("work-{:08x}", fastrand::u32(..));
        Self { ensemble, name, zk, session_timeout: "6s", observer, root: String::new() }
    }

    /// The service, for the libraries.
    pub fn service(&self) -> Service {
        Service::new(&self.zk, &self.name).unwrap()
    }

    /// A directory of the service, on a new session.
    pub fn directory(&self) -> Directory {
        Directory::open(&Registry::open(self.service()))
    }

    /// A new session for locks.
    pub fn locks(&self) -> Locks {
        Locks::new(&self.zk).unwrap()
    }

    /// A whole number from the first node's `mntr`.
    pub async fn metric(&self, name: &str) -> u64 {
        let metrics = self.ensemble.nodes()[0].ask("mntr").await.unwrap();
        let value = metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('\t'));
        value.unwrap_or_else(|| panic!("ZooKeeper has no metric {name}")).parse().unwrap()
    }

    /// The folder of the records.
    pub fn folder(&self) -> String {
        format!("/services/{}", self.name)
    }

    /// A ZooKeeper client of the test's own.
    pub async fn observer(&self) -> zklb_zk::Client {
        assert!(self.root.is_empty(), "this client would not see the tree below the chroot");
        self.client().await
    }

    /// A client that sees the whole tree.
    async fn client(&self) -> zklb_zk::Client {
        in_time("ZooKeeper", self.observer.connected()).await
    }

    /// A command for a binary, with `flags` and this cluster's settings.
    pub fn command(&self, name: &str, flags: &str) -> Command {
        let mut command = binary(name);
        command.args(flags.split_whitespace()).env("ZKLB_ZK", &self.zk);
        command.env("ZKLB_SERVICE", &self.name).env("ZKLB_SESSION_TIMEOUT", self.session_timeout);
        command
    }

    /// Runs `zklb` to its end. Returns what it printed, or if it failed what it logged.
    pub async fn zklb(&self, arguments: &str) -> Result<String, String> {
        let mut zklb = Process::spawn(&mut self.command("zklb", arguments));
        if zklb.exit().await.success() { Ok(zklb.stdout()) } else { Err(zklb.stderr()) }
    }

    /// Starts a `work-server` on `port`, and waits only until it listens.
    pub async fn server_on(&self, port: u16, flags: &str) -> WorkServer {
        WorkServer::start(self.command("work-server", flags), port).await
    }

    /// Starts a `work-server`, and waits until it has registered.
    pub async fn server(&self, flags: &str) -> WorkServer {
        let server = self.server_on(free_port().unwrap(), flags).await;
        server.logs("registered as").await;
        server
    }

    /// Starts `count` registered `work-server`s.
    pub async fn servers(&self, count: usize) -> Vec<WorkServer> {
        self.servers_with(count, "").await
    }

    /// Starts `count` registered `work-server`s, each with `flags`.
    pub async fn servers_with(&self, count: usize, flags: &str) -> Vec<WorkServer> {
        let mut servers = Vec::new();
        for _ in 0..count {
            servers.push(self.server(flags).await);
        }
        servers
    }

    /// Starts a `client-runner` that holds `sessions`.
    pub fn runner(&self, sessions: u32, flags: &str) -> Runner {
        Runner::start(self.command("client-runner", flags), sessions)
    }

    /// Starts a `client-runner --listen`. Unless `flags` name another ZooKeeper, it waits for the session too, so that
    /// a first client does not spend its connect timeout on that.
    pub async fn listener(&self, flags: &str) -> ListenerProcess {
        let listener = ListenerProcess::start(self.command("client-runner", flags)).await;
        if !flags.split_whitespace().any(|flag| flag == "--zk") {
            listener.logs("connected to ZooKeeper").await;
        }
        listener
    }

    /// Starts a `work-server` that forwards to `port`, and waits until it has registered.
    pub async fn forward(&self, port: u16, flags: &str) -> WorkServer {
        self.server(&format!("--forward {port} {flags}")).await
    }

    /// Starts a `work-server` that observes `port`, and waits until it has registered.
    pub async fn observe(&self, port: u16, flags: &str) -> Process {
        let observer =
            Process::spawn(&mut self.command("work-server", &format!("--observe {port} {flags}")));
        observer.logs("registered as").await;
        observer
    }

    /// Writes a persistent record into the service's folder, as another registry's writer might.
    pub async fn put_record(&self, id: &str, record: Value) {
        self.put_record_in(&self.folder(), id, record).await;
    }

    /// Writes a persistent record into any `folder`.
    pub async fn put_record_in(&self, folder: &str, id: &str, record: Value) {
        let zk = self.client().await;
        let folder = format!("{}{folder}", self.root);
        zk.mkdir(&folder).await.unwrap();
        let path = format!("{folder}/{id}");
        zk.create(&path, record.to_string().as_bytes(), CreateMode::Persistent).await.unwrap();
    }

    /// Deletes every record, so that those of killed servers need not be waited out.
    pub async fn clear(&self) {
        let zk = self.client().await;
        for child in self.children(&self.folder()).await {
            let _ = zk.delete(&format!("{}{}/{child}", self.root, self.folder()), None).await;
        }
    }

    /// Every record as plain JSON, read without our own directory, in order of port.
    pub async fn records(&self) -> Vec<(Value, Stat)> {
        let read = async || {
            let zk = self.client().await;
            let mut records = Vec::<(Value, Stat)>::new();
            let children = match zk.list_children(&format!("{}{}", self.root, self.folder())).await
            {
                Err(Error::NoNode) => Vec::new(),
                children => children?,
            };
            for child in children {
                let (data, stat) =
                    zk.get_data(&format!("{}{}/{child}", self.root, self.folder())).await?;
                records.push((serde_json::from_slice(&data).unwrap_or_default(), stat));
            }
            records.sort_by_key(|(record, _)| record["port"].as_u64());
            Ok::<_, Error>(records)
        };
        let mut records = None;
        eventually("the records", async || {
            records = read().await.ok();
            records.is_some()
        })
        .await;
        records.unwrap()
    }

    /// The children of `path`, or none if it does not exist.
    pub async fn children(&self, path: &str) -> Vec<String> {
        let path = &format!("{}{path}", self.root).parse().unwrap();
        let list = self.observer.retry(|zk| async move {
            // The observer's node may lag behind the one that the test has just written through.
            zk.sync().await?;
            zklb_zk::children(&zk, path).await
        });
        in_time("a list of children", list).await.unwrap()
    }

    /// Waits until `path` has `count` children.
    pub async fn has_children(&self, path: &str, count: usize) {
        eventually_eq(path, count, async || self.children(path).await.len()).await;
    }

    /// Waits until the record on `port` is in `state`, and returns zklb's part of it.
    pub async fn reaches(&self, port: u16, state: &str) -> Value {
        let mut found = Value::Null;
        eventually_eq(&format!("the state on port {port}"), state, async || {
            let record = self.records().await.into_iter().find(|(it, _)| it["port"] == port);
            found = record.map(|(mut it, _)| it["zklb"].take()).unwrap_or_default();
            found["state"].clone()
        })
        .await;
        found
    }

    /// Kills the ensemble's leader.
    pub async fn kill_leader(&mut self) {
        for node in self.ensemble.nodes_mut() {
            if node.ready().await.unwrap() == Mode::Leader {
                return node.kill();
            }
        }
        panic!("the ensemble has no leader");
    }

    /// The port and the counter of each record, in order of port.
    pub async fn published(&self) -> Vec<(u16, u32)> {
        let number = |value: &Value| value.as_u64().unwrap_or(0);
        let summarise = |(record, _): &(Value, Stat)| {
            (number(&record["port"]) as u16, number(&record["zklb"]["connections"]) as u32)
        };
        self.records().await.iter().map(summarise).collect()
    }

    /// Waits until ZooKeeper lists exactly `servers`, with counters that are true and add up to
    /// `total`. Returns the counts.
    pub async fn settles(&self, servers: &[WorkServer], total: u32) -> Vec<u32> {
        let mut counts = Vec::new();
        eventually_eq("(the true total, what is published wrongly)", (total, None), async || {
            let mut truth = Vec::new();
            for server in servers {
                truth.push((server.port, server.count().await));
            }
            counts = truth.iter().map(|(_, count)| *count).collect();
            truth.sort_unstable();
            (counts.iter().sum(), Some(self.published().await).filter(|seen| *seen != truth))
        })
        .await;
        counts
    }
}

/// The highest of `counts` minus the lowest.
pub fn spread(counts: &[u32]) -> u32 {
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}
