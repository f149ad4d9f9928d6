//! Listeners that follow the protocol, in front of programs that have only observers.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use zklb_localzk::free_port;
use zklb_testkit::stock::{Clients, Fleet, StockServer};
use zklb_testkit::{
    Cluster, Process, Signal, Upgradable, eventually, eventually_eq, in_time, spread,
};

use super::REVIEWS;
use super::mqtt::{nothing_is_lost, subscriber};
use crate::departures::{GOAWAY, SERVICE_RESTART, SETTINGS, UPGRADE, receives};

/// Waits until the clients of all `groups` together are on `ports`, with most minus fewest at most 2.
async fn level(groups: &[Clients], ports: &[u16], total: u32) {
    let uneven = async || {
        let on = |port: &u16| groups.iter().map(|it| it.counts(&[*port])[0]).sum();
        let counts = Vec::<u32>::from_iter(ports.iter().map(on));
        (counts.iter().sum::<u32>() != total || spread(&counts) > 2).then_some(counts)
    };
    eventually_eq("the counts that are not level", None, uneven).await;
}

#[tokio::test]
async fn grpc_through_two_unequal_listeners_follows_a_join_and_a_rolling_drain_fails_no_call() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::observed(&cluster, StockServer::Grpcio, 3, "").await;
    let larger = cluster.listener("--protocol grpc").await;
    let smaller = cluster.listener("--protocol grpc").await;
    let mut groups = [Clients::grpcio(larger.port, 45), Clients::grpcio(smaller.port, 15)];
    level(&groups, fleet.ports(), 60).await;
    sleep(REVIEWS).await;
    let connections = |groups: &[Clients]| groups.iter().map(Clients::connections).sum::<usize>();
    let before = connections(&groups);
    fleet.add().await;
    level(&groups, fleet.ports(), 60).await;
    sleep(REVIEWS).await;
    let reconnects = connections(&groups) - before;
    assert!(reconnects <= 17, "{reconnects}");

    for port in fleet.ports() {
        cluster.zklb(&format!("drain 127.0.0.1:{port} --wait")).await.unwrap();
        let others = Vec::from_iter(fleet.ports().iter().copied().filter(|it| it != port));
        let elsewhere = async || groups.iter().flat_map(|it| it.counts(&others)).sum::<u32>();
        eventually_eq("the clients on the other servers", 60, elsewhere).await;
        cluster.zklb(&format!("undrain 127.0.0.1:{port}")).await.unwrap();
    }
    level(&groups, fleet.ports(), 60).await;
    for clients in &mut groups {
        clients.finish_unharmed().await;
    }
}

#[tokio::test]
async fn a_program_that_is_stopped_after_its_observer_fails_no_call() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::observed(&cluster, StockServer::Grpcio, 2, "--protocol grpc").await;
    let listener = cluster.listener("--protocol grpc").await;
    let mut clients = Clients::grpcio(listener.port, 12);
    clients.level(fleet.ports()).await;
    fleet.restart(0, &clients).await;
    clients.level(fleet.ports()).await;
    clients.finish_unharmed().await;
}

#[tokio::test]
async fn mqtt_is_levelled_only_with_consent_and_a_stopping_listener_publishes_no_will() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::observed(&cluster, StockServer::Mosquitto, 1, "").await;
    let first = subscriber(fleet.ports()[0]).await;
    let port = free_port().unwrap();
    let listen = |flags| {
        let flags = format!("--listen {port} --protocol mqtt {flags}");
        Process::spawn(&mut cluster.command("client-runner", &flags))
    };
    let mut listener = listen("");
    listener.logs("listening on").await;
    let devices = Clients::paho_devices(port, 8, "3.1.1", "tcp");
    devices.arrive(fleet.ports()).await;
    fleet.add().await;
    let second = subscriber(fleet.ports()[1]).await;
    sleep(REVIEWS).await;
    assert_eq!(devices.close_codes(), [0; 0]);

    listener.signal(Signal::TERM);
    assert!(listener.exit().await.success());
    assert!(!listener.stderr().contains("cutting"), "{}", listener.stderr());
    let _listener = listen("--rebalance-streams");
    eventually_eq("the goodbyes", 8, async || devices.close_codes().len().min(8)).await;
    devices.arrive(fleet.ports()).await;
    nothing_is_lost(devices, &[first, second]).await;
}

/// An observed program that the test plays itself.
struct Played {
    port: u16,
    socket: TcpListener,
    _observer: Process,
}

impl Played {
    async fn start(cluster: &Cluster, flags: &str) -> Self {
        let port = free_port().unwrap();
        let socket = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        Self {
            port,
            socket,
            _observer: cluster.observe(port, &format!("--check-tcp {flags}")).await,
        }
    }

    async fn accept(&self) -> TcpStream {
        in_time("a connection", self.socket.accept()).await.unwrap().0
    }

    /// Connects to the listener on `port`, which must choose this program. Returns the client's end and the program's,
    /// once the program's `opening` has arrived.
    async fn connect(&self, port: u16, opening: &[u8]) -> (TcpStream, TcpStream) {
        let mut client = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let mut server = self.accept().await;
        server.write_all(opening).await.unwrap();
        receives(&mut client, opening).await;
        (client, server)
    }

    async fn drain(&self, cluster: &Cluster, flags: &str) {
        cluster.zklb(&format!("drain 127.0.0.1:{} {flags}", self.port)).await.unwrap();
    }
}

#[tokio::test]
async fn a_connection_that_has_had_no_byte_gets_another_server_and_notices_nothing() {
    let cluster = Cluster::shared().await;
    let old = Played::start(&cluster, "").await;
    let listener = cluster.listener("--protocol websocket").await;
    let (mut client, mut old_end) = old.connect(listener.port, b"").await;
    let new = Played::start(&cluster, "").await;
    old.drain(&cluster, "--wait").await;
    assert_eq!(old_end.read(&mut [0]).await.unwrap(), 0);

    let mut server = new.accept().await;
    client.write_all(b"GET /").await.unwrap();
    receives(&mut server, b"GET /").await;
    server.write_all(UPGRADE).await.unwrap();
    receives(&mut client, UPGRADE).await;

    // The follower has come along.
    cluster.zklb(&format!("undrain 127.0.0.1:{}", old.port)).await.unwrap();
    new.drain(&cluster, "").await;
    receives(&mut client, SERVICE_RESTART).await;
}

#[tokio::test]
async fn consent_on_either_side_moves_websockets_and_those_that_stay_open_are_no_load() {
    for (observer, listener) in
        [("--protocol websocket --rebalance-streams", ""), ("", "--rebalance-streams")]
    {
        let cluster = Cluster::shared().await;
        let full = Played::start(&cluster, observer).await;
        let listener = cluster.listener(&format!("--protocol websocket {listener}")).await;
        let mut streams = Vec::new();
        for _ in 0..6 {
            streams.push(full.connect(listener.port, UPGRADE).await);
        }
        let has_all = async || cluster.published().await == [(full.port, 6)];
        eventually("the count to rise", has_all).await;
        let _empty = Played::start(&cluster, observer).await;
        let is_out_of_the_count = async || {
            // A client that goes on sending is not hung up on.
            for (client, _) in &mut streams {
                client.write_all(b"\x89\x80\0\0\0\0").await.unwrap();
            }
            cluster.published().await.iter().any(|&(port, count)| port == full.port && count <= 3)
        };
        eventually("the count to fall", is_out_of_the_count).await;
        let is_told = |(client, _): &&(TcpStream, _)| client.try_read(&mut [0; 4]).is_ok();
        assert!(streams.iter().filter(is_told).count() >= 3);
    }
}

#[tokio::test]
async fn a_listener_that_is_upgraded_in_mid_frame_says_its_goodbye_after_the_frame() {
    let cluster = Cluster::shared().await;
    let old = Played::start(&cluster, "").await;
    let port = free_port().unwrap();
    let flags = format!("--listen {port} --protocol http2");
    let mut listener = Upgradable::start(&cluster, "client-runner", &flags).await;
    let (mut client, mut server) = old.connect(port, SETTINGS).await;
    let half = b"\0\0\x08\0\0\0\0\0\x01half";
    server.write_all(half).await.unwrap();
    receives(&mut client, half).await;

    listener.upgrade().await;
    let _new = Played::start(&cluster, "").await;
    old.drain(&cluster, "").await;
    sleep(REVIEWS / 2).await;
    server.write_all(b"rest").await.unwrap();
    receives(&mut client, &[b"rest", GOAWAY].concat()).await;
}
