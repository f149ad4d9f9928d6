//! `zklb agent`: many roles in one process, and reloading their file.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::TcpListener;

use serde_json::Value;
use tokio::net::TcpStream;
use zklb_localzk::free_port;
use zklb_testkit::http::{get, metric};
use zklb_testkit::procfs::established;
use zklb_testkit::{
    Cluster, Greeter, Proxy, Signal, Upgradable, eventually, eventually_eq, forwarder_table,
    greeted, listener_table, observer_table,
};
use zklb_zk::Stat;

use crate::streams::echoes;

const PATIENCE: &str = "connect-timeout = \"1m\"\ncheck-timeout = \"1m\"\ndrain-timeout = \"1m\"\n";

/// A program, with a listener and a forwarder for it.
struct Service<'a> {
    cluster: &'a Cluster,
    name: String,
    program: Greeter,
    listener: u16,
    forwarder: u16,
}

impl<'a> Service<'a> {
    async fn new(cluster: &'a Cluster, name: &str) -> Self {
        let [listener, forwarder] = [(); 2].map(|()| free_port().unwrap());
        let name = format!("{}-{name}", cluster.name);
        let program = Greeter::start().await;
        Self { cluster, name, program, listener, forwarder }
    }

    /// The agent's tables for this service. The forwarder's table comes last, so that more keys can follow it.
    fn tables(&self) -> String {
        listener_table(&self.name, self.listener)
            + &forwarder_table(&self.name, self.forwarder, self.program.port)
    }

    async fn open(&self) -> TcpStream {
        let (port, stream) = greeted(self.listener).await.unwrap();
        assert_eq!(port, self.program.port);
        stream
    }

    async fn record(&self) -> Option<(Value, Stat)> {
        record(self.cluster, &self.name).await
    }

    /// Waits until its record has `value` for one of zklb's own keys.
    async fn publishes(&self, key: &str, value: impl Into<Value>) {
        let published = async || self.record().await.map(|(record, _)| record["zklb"][key].clone());
        eventually_eq(&format!("{key} of {}", self.name), Some(value.into()), published).await;
    }
}

async fn record(cluster: &Cluster, service: &str) -> Option<(Value, Stat)> {
    let folder = format!("/services/{service}");
    let path = format!("{folder}/{}", cluster.children(&folder).await.first()?);
    let (data, stat) = cluster.observer().await.get_data(&path).await.ok()?;
    Some((serde_json::from_slice(&data).unwrap(), stat))
}

async fn is_refused(port: u16) -> bool {
    let attempt = TcpStream::connect(("127.0.0.1", port)).await;
    attempt.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

#[tokio::test]
async fn a_reload_leaves_changes_starts_and_drains_roles_and_cuts_no_stream() {
    let cluster = Cluster::shared().await;
    let new = async |name| Service::new(&cluster, name).await;
    let (kept, mut changed, removed, added) =
        tokio::join!(new("kept"), new("changed"), new("removed"), new("added"));
    let config = [PATIENCE, &kept.tables(), &changed.tables(), &removed.tables()].concat();
    let agent = Upgradable::agent(&cluster, &config).await;
    let mut streams = vec![kept.open().await, changed.open().await, removed.open().await];
    for service in [&kept, &changed, &removed] {
        service.publishes("connections", 1).await;
    }
    let untouched = kept.record().await.unwrap();
    let (before, _) = changed.record().await.unwrap();

    // Both of its roles change, and the tables come in another order.
    let _old_program = std::mem::replace(&mut changed.program, Greeter::start().await);
    let tables = changed.tables().replace("\n[[server]]", "policy = \"random\"\n[[server]]");
    let config = [PATIENCE, &added.tables(), &tables, "weight = 3\n", &kept.tables()].concat();
    let said = agent.reload(&config).await.unwrap();
    assert!(said.contains(&format!("reloaded {}: ", agent.config_path().display())), "{said}");

    changed.publishes("weight", 3).await;
    streams.extend([changed.open().await, added.open().await]);
    changed.publishes("connections", 2).await;
    assert_eq!(changed.record().await.unwrap().0["id"], before["id"]);
    removed.publishes("state", "draining").await;
    eventually("the removed listener to close", async || is_refused(removed.listener).await).await;
    for stream in &mut streams {
        echoes(stream).await;
    }

    streams.remove(2);
    eventually("the removed record to go", async || removed.record().await.is_none()).await;
    assert_eq!(kept.record().await.unwrap(), untouched);
    for service in [&changed, &added] {
        assert_eq!(service.record().await.unwrap().1.ephemeral_owner, untouched.1.ephemeral_owner);
    }

    agent.reload(&(config + &removed.tables())).await.unwrap();
    streams.push(removed.open().await);
    for stream in &mut streams {
        echoes(stream).await;
    }
}

#[tokio::test]
async fn a_reload_that_cannot_be_done_whole_changes_nothing() {
    let cluster = Cluster::shared().await;
    let service = Service::new(&cluster, "old").await;
    let added = Service::new(&cluster, "new").await;
    let agent = Upgradable::agent(&cluster, &[PATIENCE, &service.tables()].concat()).await;
    let mut stream = service.open().await;
    service.publishes("connections", 1).await;
    let before = service.record().await;

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap();
    let path = agent.config_path();
    let good = [PATIENCE, &service.tables(), "weight = 3\n", &added.tables()].concat();
    // The testkit puts two lines of its own at the top of the file.
    let place = format!("{}:{}: ", path.display(), good.lines().count() + 3);
    for (more, causes) in [
        ("wieght = 2\n", [&*place, "weight"]),
        ("weight = 0\n", [&*place, "weight"]),
        ("[[server\n", [&*place, ""]),
        (&*listener_table("other", taken.port()), ["cannot listen", &taken.to_string()]),
    ] {
        let warning = agent.reload(&[&good, more].concat()).await.unwrap_err();
        assert!(causes.iter().all(|cause| warning.contains(cause)), "{warning}");
        echoes(&mut stream).await;
        assert!(is_refused(added.listener).await, "{more}");
        assert_eq!((service.record().await, added.record().await), (before.clone(), None));
    }

    agent.reload(&good).await.unwrap();
    service.publishes("weight", 3).await;
    added.open().await;
    echoes(&mut stream).await;
}

#[tokio::test]
async fn a_program_that_a_reload_gives_to_another_service_gets_no_more_of_the_old_ones_clients() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let config = |service: &str| {
        format!("drain-timeout = \"10m\"\n{}", observer_table(service, program.port))
    };
    let agent = Upgradable::agent(&cluster, &config(&cluster.name)).await;
    cluster.has_children(&cluster.folder(), 1).await;
    let listener = cluster.listener("--connect-timeout 1s").await;
    let (_, mut earlier) = greeted(listener.port).await.unwrap();

    agent.reload(&config(&format!("{}-other", cluster.name))).await.unwrap();
    eventually("a refusal", async || greeted(listener.port).await.is_err()).await;

    // The record goes only now, because a listener that has missed the drain takes its going for ZooKeeper's mistake.
    agent.signal(Signal::KILL);
    cluster.clear().await;
    assert!(greeted(listener.port).await.is_err());
    echoes(&mut earlier).await;
}

#[tokio::test]
async fn a_hundred_services_share_one_session_and_one_admin_port() {
    let mut cluster = Cluster::shared().await;
    let programs = Greeter::many(100).await;
    let proxy = Proxy::start(cluster.zk.rsplit_once(':').unwrap().1.parse().unwrap());
    cluster.zk = proxy.address();
    let admin = free_port().unwrap();
    let mut config = format!("{PATIENCE}admin = \"127.0.0.1:{admin}\"\n");
    let mut services = Vec::new();
    for (number, program) in programs.iter().enumerate() {
        let name = format!("{}-{number}", cluster.name);
        let listener = free_port().unwrap();
        config += &listener_table(&name, listener);
        let server = if number % 2 == 0 { free_port().unwrap() } else { program.port };
        config += &match number % 2 {
            0 => forwarder_table(&name, server, program.port),
            _ => observer_table(&name, program.port),
        };
        services.push((name, listener, server));
    }
    let mut agent = Upgradable::agent(&cluster, &config).await;

    let mut streams = Vec::new();
    let mut owners = BTreeSet::new();
    for ((name, listener, _), program) in services.iter().zip(&programs) {
        let (port, stream) = greeted(*listener).await.unwrap();
        assert_eq!(port, program.port);
        streams.push(stream);
        owners.insert(record(&cluster, name).await.unwrap().1.ephemeral_owner);
    }
    assert_eq!(owners.len(), 1);
    eventually_eq("the connections to ZooKeeper", 1, async || established(proxy.port())).await;
    eventually_eq("readiness", 200, async || get(admin, "/readyz").await.0).await;

    let (_, text) = get(admin, "/metrics").await;
    let families = Vec::from_iter(text.lines().filter(|line| line.starts_with("# TYPE ")));
    assert_eq!(BTreeSet::from_iter(&families).len(), families.len(), "a family comes twice");
    let samples = text.lines().filter(|line| !line.starts_with('#'));
    let series = Vec::from_iter(samples.filter_map(|line| Some(line.rsplit_once(' ')?.0)));
    assert_eq!(BTreeSet::from_iter(&series).len(), series.len(), "a series comes twice");
    for family in ["zklb_client_ready{", "zklb_server_ready{"] {
        assert_eq!(series.iter().filter(|series| series.starts_with(family)).count(), 100);
    }
    let (name, listener, forwarder) = &services[0];
    for (family, port) in [("zklb_client_sessions", listener), ("zklb_server_sessions", forwarder)]
    {
        let labels = [&*format!("service=\"{name}\""), &format!("address=\"127.0.0.1:{port}\"")];
        assert_eq!(metric(admin, family, &labels).await, 1.0);
    }

    assert_eq!(agent.upgrade().await, 150);
    for stream in &mut streams {
        echoes(stream).await;
    }
    eventually_eq("the connections to ZooKeeper", 1, async || established(proxy.port())).await;

    drop(streams);
    agent.signal(Signal::TERM);
    assert!(agent.exit().await.success());
    for (name, ..) in &services {
        assert_eq!(record(&cluster, name).await, None);
    }
}
