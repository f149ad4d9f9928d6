//! Records and directories.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use serde_json::json;
use tokio::sync::watch;
use zklb_client::{Client, ConnectError};
use zklb_registry::{Address, Directory, Protocol, Record, Registration, Registry, Service};
use zklb_testkit::{Cluster, Process, Signal, eventually, eventually_eq};
use zklb_zk::{CreateMode, Operation};
use zookeeper_client as stock;

fn ports(directory: &Directory) -> BTreeSet<u16> {
    directory.snapshot().entries().iter().map(|entry| entry.record.address.port()).collect()
}

/// Registers an address that nothing will dial, on a session of its own.
fn register(service: &Service, port: u16) -> (Registry, Registration) {
    let address = Address::new("127.0.0.1".parse().unwrap(), port);
    let (_, record) = watch::channel(Record::new(address, Protocol::Tcp));
    let registry = Registry::open(service.clone());
    let registration =
        Registration::start(zklb_net::sys::unique_id().to_string(), &registry, record, |record| {
            Some(record.clone())
        });
    (registry, registration)
}

async fn withdraw((registry, registration): (Registry, Registration)) {
    drop(registration);
    registry.close().await;
}

#[tokio::test]
async fn a_record_has_the_documented_fields_and_a_dialable_address() {
    let cluster = Cluster::shared().await;
    let server = cluster.server("--bind 0.0.0.0 --max-connections 1000 --weight 2 --zone a").await;
    server.logs("which other machines cannot reach").await;

    let (mut record, stat) = cluster.records().await.remove(0);
    assert_ne!(stat.ephemeral_owner, 0);
    let id = record["id"].take();
    assert!(cluster.observer().await.list_children(&cluster.folder()).await.unwrap() == [id]);
    assert!(
        record["registrationTimeUTC"].take().is_u64() && record["zklb"]["revision"].take().is_u64()
    );
    assert!(record["uriSpec"].take().is_object());
    let loopback = record["zklb"]["loopback"].take();
    assert!(loopback["host"].is_string() && loopback["id"].is_string());
    let expected = json!({
        "name": cluster.name, "id": null, "address": "127.0.0.1", "port": server.port,
        "sslPort": null, "payload": null, "registrationTimeUTC": null, "serviceType": "DYNAMIC",
        "enabled": true, "uriSpec": null,
        "zklb": {
            "protocol": "zklb/1", "connections": 0, "revision": null, "max_connections": 1000,
            "weight": 2, "zone": "a", "state": "up", "traffic": 0, "loopback": null,
        },
    });
    assert_eq!(record, expected);
}

#[tokio::test]
async fn a_record_comes_back_whatever_is_done_to_it() {
    let cluster = Cluster::shared().await;
    let servers = cluster.servers(1).await;
    let zk = cluster.observer().await;
    let folder = cluster.folder();
    let path = format!("{folder}/{}", zk.list_children(&folder).await.unwrap()[0]);

    zk.set_data(&path, b"overwritten", None).await.unwrap();
    cluster.settles(&servers, 0).await;

    zk.multi(&[Operation::Delete(&path), Operation::Delete(&folder)]).await.unwrap();
    cluster.settles(&servers, 0).await;

    let (copy, _) = zk.get_data(&path).await.unwrap();
    let impostor = Operation::Create(&path, &copy, CreateMode::Persistent);
    zk.multi(&[Operation::Delete(&path), impostor]).await.unwrap();
    let is_ephemeral = async || cluster.records().await.iter().any(|(_, s)| s.ephemeral_owner != 0);
    eventually("an ephemeral record", is_ephemeral).await;
}

#[tokio::test]
async fn a_server_restarted_before_its_old_session_expires_is_one_server_throughout() {
    let mut cluster = Cluster::shared().await;
    cluster.session_timeout = "4s";
    let old = cluster.server("").await;
    let directory = cluster.directory();
    eventually_eq("the directory", 1, async || ports(&directory).len()).await;

    let port = old.port;
    drop(old);
    let new = cluster.server_on(port, "--zone new").await;
    new.logs("registered as").await;
    assert_eq!(cluster.records().await.len(), 2);
    let zone = async || directory.snapshot().entries()[0].record.zone.clone();
    eventually_eq("the listed zone", Some("new".to_owned()), zone).await;

    eventually("the old record to expire", async || {
        assert_eq!(directory.snapshot().entries().len(), 1);
        cluster.records().await.len() == 1
    })
    .await;
    assert_eq!(directory.refresh().await.entries().len(), 1);
    cluster.settles(&[new], 0).await;
}

#[tokio::test]
async fn a_thousand_quick_joins_and_leaves_end_in_the_right_list() {
    let cluster = Cluster::shared().await;
    let service = cluster.service();
    let directory = cluster.directory();
    let mut members = VecDeque::new();
    for batch in 0..50 {
        let joining = (1..=20).map(|n| batch * 20 + n);
        members.extend(joining.clone().map(|port| register(&service, port)));
        eventually("a batch to join", async || {
            ports(&directory).is_superset(&joining.clone().collect())
        })
        .await;
        futures_util::future::join_all(members.drain(..members.len() - 5).map(withdraw)).await;
    }
    eventually_eq("the directory", BTreeSet::from_iter(996..=1000), async || ports(&directory))
        .await;
}

#[tokio::test]
async fn directories_end_up_right_after_a_rolling_restart_amid_joins_and_leaves() {
    let mut cluster = Cluster::start(3).await;
    let service = cluster.service().session_timeout(Duration::from_secs(3));
    let directories = [(); 4].map(|()| Directory::open(&Registry::open(service.clone())));
    let mut members: VecDeque<_> = (1..=3).map(|port| register(&service, port)).collect();
    for (node, port) in (0..3).zip((4..).step_by(2)) {
        cluster.ensemble.nodes_mut()[node].kill();
        members.push_back(register(&service, port));
        withdraw(members.pop_front().unwrap()).await;
        cluster.ensemble.revive().await.unwrap();
        members.push_back(register(&service, port + 1));
        withdraw(members.pop_front().unwrap()).await;
    }
    for directory in &directories {
        eventually_eq("a directory", BTreeSet::from([7, 8, 9]), async || ports(directory)).await;
    }
}

#[tokio::test]
async fn children_that_are_not_records_are_skipped_with_one_warning_each() {
    let cluster = Cluster::shared().await;
    let mut servers = cluster.servers_with(1, "--no-rebalance").await;
    let zk = cluster.observer().await;
    let huge = vec![b'x'; 100_000];
    let junk =
        [("empty", &b""[..]), ("binary", b"\xff\x1b[2J"), ("cut", br#"{"addr"#), ("huge", &huge)];
    for (name, data) in junk {
        zk.create(&format!("{}/{name}", cluster.folder()), data, CreateMode::Persistent)
            .await
            .unwrap();
    }
    let runner = cluster.runner(20, "--rate 10");
    runner.landed().await;
    servers.push(cluster.server("").await);
    servers.remove(0).signal(Signal::KILL);
    runner.fails_over(20).await;

    let log = runner.stderr();
    for (name, _) in junk {
        assert_eq!(log.matches(&format!("skipping {name:?}")).count(), 1, "{log}");
    }
    assert!(!log.contains('\x1b'));
    runner.finish_unharmed().await;
}

#[tokio::test]
async fn plain_tcp_servers_are_listed_but_get_no_framed_session() {
    let cluster = Cluster::shared().await;
    let _plain = register(&cluster.service(), 9);
    let client =
        Client::builder(cluster.service()).connect_timeout(Duration::from_millis(200)).build();
    eventually("the reason", async || {
        let error = client.connect().await.unwrap_err();
        matches!(&error, ConnectError::NoServers { detail, .. } if detail.contains("another protocol"))
    })
    .await;
}

#[tokio::test]
async fn a_connect_string_works_as_typed_and_its_chroot_is_created() {
    let mut cluster = Cluster::start(1).await;
    let port = cluster.ensemble.nodes()[0].port();
    cluster.zk = format!(" zk://localhost:{port}, 127.0.0.1:{port},/prod/eu/ ");
    let _server = cluster.server("--registry-path apps/").await;
    let folder = format!("/prod/eu/apps/{}", cluster.name);
    assert_eq!(cluster.observer().await.list_children(&folder).await.unwrap().len(), 1);

    let mut console =
        Process::spawn(&mut cluster.command("client-runner", "--registry-path /apps"));
    console.write("found\n");
    console.prints("found").await;
}

#[tokio::test]
async fn a_folder_that_may_not_be_used_is_named() {
    let cluster = Cluster::start(1).await;
    let zk = stock::Client::connect(&cluster.zk).await.unwrap();
    zk.auth("digest", b"owner:secret").await.unwrap();
    zk.mkdir(
        &cluster.folder(),
        &stock::CreateMode::Persistent.with_acls(stock::Acls::creator_all()),
    )
    .await
    .unwrap();

    let server = cluster.server_on(zklb_localzk::free_port().unwrap(), "").await;
    server.logs(&format!("cannot register under {}: permission is denied", cluster.folder())).await;
    let runner = cluster.runner(1, "");
    runner.logs(&format!("cannot read {}: permission is denied", cluster.folder())).await;

    // Once it may, it needs no permission above the folder.
    zk.set_acl("/services", &stock::Acls::anyone_read(), None).await.unwrap();
    zk.set_acl(&cluster.folder(), &stock::Acls::anyone_all(), None).await.unwrap();
    runner.landed().await;
}
