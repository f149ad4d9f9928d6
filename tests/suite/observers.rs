//! `work-server --observe`.

use std::io::ErrorKind;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use zklb_client::Connector;
use zklb_localzk::free_port;
use zklb_testkit::{
    Cluster, Greeter, Process, Signal, Upgradable, eventually, eventually_eq, greeted, http,
    in_time, listener_table, observer_table, spread,
};

use crate::streams::{counts, echoes};

#[tokio::test]
async fn four_listeners_level_out_connections_that_bypass_them() {
    let cluster = Cluster::shared().await;
    let programs = Greeter::many(8).await;
    let mut streams = Vec::new();
    for _ in 0..200 {
        streams.push(greeted(programs[0].port).await.unwrap());
    }
    let _observers =
        join_all(programs.iter().map(|program| cluster.observe(program.port, ""))).await;
    let listeners = join_all((0..4).map(|_| cluster.listener(""))).await;
    for listener in listeners.iter().cycle().take(2000) {
        streams.push(greeted(listener.port).await.unwrap());
    }
    eventually_eq("the total", 2200, async || counts(&programs).iter().sum::<u32>()).await;
    assert!(spread(&counts(&programs)) <= 10, "{:?}", counts(&programs));
}

#[tokio::test]
async fn a_listener_that_is_left_alone_levels_a_burst_beside_direct_connections() {
    let mut cluster = Cluster::shared().await;
    let programs = Greeter::many(2).await;
    cluster.session_timeout = "30s";
    let _direct = join_all((0..40).map(|_| greeted(programs[0].port))).await;
    let _observers =
        join_all(programs.iter().map(|it| cluster.observe(it.port, "--check-interval 1h"))).await;
    let listener = cluster.listener("").await;
    let mut other = cluster.listener("").await;
    let members = format!("/zklb/{}/listeners", cluster.name);
    cluster.has_children(&members, 2).await;
    other.signal(Signal::TERM);
    assert!(other.exit().await.success());
    assert_eq!(cluster.children(&members).await.len(), 1);

    // This first connection waits for fresh counts, which gives the listener time to hear that the other has left.
    listener.open(1).await;
    let _streams = join_all((0..40).map(|_| greeted(listener.port))).await;
    eventually_eq("the total", 80, async || counts(&programs).iter().sum::<u32>()).await;
    assert!(spread(&counts(&programs)) <= 2, "{:?}", counts(&programs));
}

#[tokio::test]
async fn the_record_has_the_programs_address_and_the_kernels_count_without_the_probes() {
    let cluster = Cluster::shared().await;
    let program = Greeter::on("::", free_port().unwrap()).await;
    let port = program.port;
    let mut streams =
        vec![greeted(port).await.unwrap().1, TcpStream::connect(("::1", port)).await.unwrap()];
    // Each probe stays connected for a third of a second.
    let slow = "--check-interval 100ms --check-timeout 10s --check-send slow --check-expect slow";
    let _observer = cluster.observe(port, slow).await;
    let (record, stat) = cluster.records().await.remove(0);
    assert_eq!((&record["address"], &record["port"]), (&"127.0.0.1".into(), &port.into()));
    assert_eq!(
        (&record["zklb"]["protocol"], &record["zklb"]["connections"]),
        (&"tcp".into(), &2.into())
    );

    for _ in 0..4 {
        program.holds(2).await;
        program.holds(3).await;
    }
    assert_eq!(cluster.records().await[0].1.version, stat.version);
    streams.pop();
    eventually_eq("the count", [(port, 1)], async || cluster.published().await).await;
}

#[tokio::test]
async fn listeners_keep_to_an_observed_cap_and_a_stopping_observer_waits_for_the_connections() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let mut observer =
        cluster.observe(program.port, "--max-connections 3 --drain-timeout 1h").await;
    let listener = cluster.listener("--connect-timeout 1s").await;
    let mut streams = listener.open(3).await;
    assert_eq!(greeted(listener.port).await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
    listener.logs(": all servers full").await;

    observer.signal(Signal::TERM);
    eventually("the drain", async || cluster.records().await[0].0["zklb"]["state"] == "draining")
        .await;
    echoes(&mut streams[0].1).await;
    assert!(observer.is_running());
    drop(streams);
    assert!(observer.exit().await.success() && cluster.records().await.is_empty());
}

#[tokio::test]
async fn an_observer_says_when_its_port_has_no_listener() {
    let flags = format!("--observe {0} --zk 127.0.0.1:{0}", free_port().unwrap());
    let observer = Process::spawn(zklb_testkit::binary("work-server").args(flags.split(' ')));
    observer.logs("so there is nothing to count").await;
}

#[tokio::test]
async fn an_observer_that_stops_does_not_hide_the_one_that_has_replaced_it() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let old = cluster.observe(program.port, "--drain-timeout 1h").await;
    let _keeps_it_draining = zklb_testkit::greeted(program.port).await.unwrap();
    let _new = cluster.observe(program.port, "").await;
    let counts =
        async || Vec::from_iter(cluster.published().await.into_iter().map(|(_, count)| count));
    eventually_eq("the counts", [1, 1], counts).await;

    old.signal(Signal::TERM);
    let draining =
        async || cluster.records().await.iter().filter(|(it, _)| it["enabled"] == false).count();
    eventually_eq("the draining records", 1, draining).await;
    cluster.listener("").await.open(1).await;
}

/// Waits until `/readyz` on the port `admin` has this `status`, which shows whether a listener knows any server.
async fn has_readiness(admin: u16, status: u16) {
    eventually_eq("the readiness", status, async || http::get(admin, "/readyz").await.0).await;
}

#[tokio::test]
async fn a_program_that_takes_the_port_of_a_stopped_one_gets_no_connection() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let port = program.port;
    let mut observer = cluster.observe(port, "").await;
    let admin = free_port().unwrap();
    let listener = cluster.listener(&format!("--connect-timeout 500ms --admin {admin}")).await;
    eventually("a stream", async || greeted(listener.port).await.is_ok()).await;

    observer.signal(Signal::TERM);
    assert!(observer.exit().await.success());
    drop(program);
    has_readiness(admin, 503).await;
    let _stranger = Greeter::on("127.0.0.1", port).await;
    assert_eq!(greeted(listener.port).await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

#[tokio::test]
async fn an_observer_that_is_removed_from_the_agents_file_is_no_last_resort() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let port = free_port().unwrap();
    let listener = listener_table(&cluster.name, port) + "connect-timeout = '500ms'\n";
    let observer = observer_table(&cluster.name, program.port) + "drain-timeout = '1h'\n";
    let agent = Upgradable::agent(&cluster, &format!("{listener}{observer}")).await;
    cluster.has_children(&cluster.folder(), 1).await;
    eventually("a stream", async || greeted(port).await.is_ok()).await;
    let (_, mut pooled) = greeted(port).await.unwrap();

    agent.reload(&listener).await.unwrap();
    eventually("the drain to reach the listener", async || greeted(port).await.is_err()).await;
    echoes(&mut pooled).await;
    drop(pooled);
    cluster.has_children(&cluster.folder(), 0).await;
    assert_eq!(greeted(port).await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

/// The connector's first stream lies unread, as in a pool, so only its socket shows that it has ended.
#[tokio::test]
async fn a_program_whose_record_has_vanished_is_dialled_only_while_an_earlier_stream_is_open() {
    let cluster = Cluster::shared().await;
    let program = TcpListener::bind(("127.0.0.1", free_port().unwrap())).await.unwrap();
    let port = program.local_addr().unwrap().port();
    cluster.put_record("program", json!({"address": "127.0.0.1", "port": port})).await;
    let admin = free_port().unwrap();
    let listener = cluster.listener(&format!("--connect-timeout 1s --admin {admin}")).await;
    let connector = Connector::builder(cluster.service())
        .connect_timeout(Duration::from_secs(1))
        .build_connector();
    has_readiness(admin, 200).await;
    eventually("the list", async || connector.monitor().ready().is_ok()).await;
    let open_both = async || {
        let relayed = TcpStream::connect(("127.0.0.1", listener.port)).await.unwrap();
        let direct = connector.connect().await.unwrap();
        let accept = async || in_time("a stream", program.accept()).await.unwrap();
        (relayed, direct, [accept().await, accept().await])
    };
    let (mut relayed, _direct, earlier) = open_both().await;

    cluster.clear().await;
    sleep(Duration::from_secs(6)).await;
    let _later = open_both().await;

    drop(earlier);
    assert_eq!(relayed.read_u8().await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
    eventually("the connector to stop", async || connector.connect().await.is_err()).await;
    let refused = in_time("the listener to give up", greeted(listener.port)).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::UnexpectedEof);
}
