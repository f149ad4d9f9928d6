//! Streams that are no load: those that have been asked to leave, have been ended by their server, or are only a check.

use std::fs;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use zklb_localzk::free_port;
use zklb_testkit::stock::{Clients, Fleet, StockServer};
use zklb_testkit::{
    Cluster, ListenerProcess, Namespace, Program, WorkServer, eventually, eventually_eq, in_time,
};

use crate::departures::{SERVICE_RESTART, SETTINGS, UPGRADE, receives};
use crate::programs::ping;

/// Long enough for a server to have acted on an uneven count.
const REVIEWS: Duration = Duration::from_secs(4);

/// A plain forwarder of a program that the test plays itself.
struct Played {
    program: TcpListener,
    forwarder: WorkServer,
}

impl Played {
    async fn start(cluster: &Cluster, flags: &str) -> Self {
        let program = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let flags = format!("--plain --check-tcp {flags}");
        Self {
            forwarder: cluster.forward(program.local_addr().unwrap().port(), &flags).await,
            program,
        }
    }

    /// Opens `count` streams, on which each side sends its opening. Returns the client's and the program's end of each.
    async fn open(&self, count: usize, request: &[u8], response: &[u8]) -> Vec<[TcpStream; 2]> {
        let mut streams = Vec::new();
        for _ in 0..count {
            let mut client = TcpStream::connect(("127.0.0.1", self.forwarder.port)).await.unwrap();
            client.write_all(request).await.unwrap();
            let (mut server, _) = in_time("a connection", self.program.accept()).await.unwrap();
            receives(&mut server, request).await;
            server.write_all(response).await.unwrap();
            receives(&mut client, response).await;
            streams.push([client, server]);
        }
        streams
    }
}

fn has_input([client, _]: &[TcpStream; 2]) -> bool {
    socket_has_input(client)
}

fn socket_has_input(socket: &TcpStream) -> bool {
    rustix::net::recv(socket, &mut [0], rustix::net::RecvFlags::PEEK).is_ok()
}

#[tokio::test]
async fn channels_that_were_asked_to_leave_and_keep_a_watch_open_never_count_again() {
    let cluster = Cluster::shared().await;
    let flags = "--protocol grpc --rebalance-streams";
    let watch =
        [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", SETTINGS, b"\0\0\x01\x01\x04\0\0\0\x01\x83"].concat();
    let old = Played::start(&cluster, flags).await;
    let channels = old.open(30, &watch, SETTINGS).await;
    let new = Played::start(&cluster, flags).await;
    let asked = || channels.iter().filter(|it| has_input(it)).count();
    let mut reconnected = Vec::new();
    let mut follow = async || {
        let more = new.open(asked() - reconnected.len(), &watch, SETTINGS).await;
        reconnected.extend(more);
        cluster.reaches(old.forwarder.port, "up").await
    };
    eventually("those that were asked to leave the count", async || {
        let record = follow().await;
        record["finishing"].as_u64() >= Some(14) && record["leaving"].is_null()
    })
    .await;
    sleep(REVIEWS).await;
    let record = follow().await;
    assert!(
        (14..=16).contains(&asked()) && record["connections"] == 30 - asked(),
        "{} asked, {record}",
        asked()
    );
}

#[tokio::test]
async fn pooled_connections_that_redis_has_timed_out_leave_room_under_the_cap() {
    for kind in ["--forward", "--observe"] {
        let cluster = Cluster::shared().await;
        let config = "bind 127.0.0.1\nport PORT\nsave \"\"\ntimeout 1";
        let redis = Program::start(free_port().unwrap(), "redis-server config", config).await;
        let flags = "--max-connections 20";
        let _sidecar = match kind {
            "--forward" => cluster.forward(redis.port, flags).await.process,
            _ => cluster.observe(redis.port, flags).await,
        };
        let listener = cluster.listener("--connect-timeout 50s").await;
        let mut pool = Vec::new();
        for _ in 0..20 {
            pool.push(ping(listener.port).await.unwrap());
        }
        eventually("the timeouts", async || pool.iter().all(socket_has_input)).await;
        eventually_eq("the count", 0, async || cluster.published().await[0].1).await;
        assert!(join_all((0..20).map(|_| ping(listener.port))).await.iter().all(Result::is_ok));
    }
}

#[tokio::test]
async fn a_stream_ends_once_a_peer_has_closed_its_socket_but_not_if_it_has_only_ended_its_output() {
    Namespace::run(async |_| {
        fs::write("/proc/sys/net/ipv4/tcp_fin_timeout", "1").unwrap();
        let program = TcpListener::bind("127.0.0.1:7001").await.unwrap();
        let listener =
            ListenerProcess::fixed("127.0.0.1:7001", "--keepalive 1s --access-log -").await;
        let open = async || {
            let client = TcpStream::connect(("127.0.0.1", listener.port)).await.unwrap();
            (client, program.accept().await.unwrap().0)
        };
        let (mut uploader, mut reader) = open().await;
        reader.shutdown().await.unwrap();
        let (mut forgetful, mut closing) = open().await;
        closing.write_all(b"last words").await.unwrap();
        drop(closing);
        let (gone, _inattentive) = open().await;
        let gone_address = gone.local_addr().unwrap();
        drop(gone);

        assert_eq!(listener.ending(forgetful.local_addr().unwrap()).await, "server_closed 0 10");
        assert_eq!(listener.ending(gone_address).await, "client_closed 0 0");
        let mut unread = String::new();
        forgetful.read_to_string(&mut unread).await.unwrap();
        assert_eq!(unread, "last words");
        uploader.write_all(b"more").await.unwrap();
        receives(&mut reader, b"more").await;
    })
    .await;
}

#[tokio::test]
async fn a_server_with_no_count_is_not_taken_for_empty() {
    let cluster = Cluster::shared().await;
    cluster.put_record("foreign", json!({ "host": "127.0.0.1", "port": 1 })).await;
    let played = Played::start(&cluster, "--protocol websocket --rebalance-streams").await;
    let streams = played.open(20, b"GET /", UPGRADE).await;
    sleep(REVIEWS).await;
    assert!(!streams.iter().any(has_input));
}

#[tokio::test]
async fn a_balancers_check_of_the_port_reaches_neither_the_program_nor_the_log_and_a_move_is_logged_as_one()
 {
    let cluster = Cluster::shared().await;
    let played = Played::start(&cluster, "--protocol websocket --access-log -").await;
    for _ in 0..5 {
        drop(std::net::TcpStream::connect(("127.0.0.1", played.forwarder.port)).unwrap());
    }
    let [mut client, server] = played.open(1, b"GET /", UPGRADE).await.remove(0);
    cluster.zklb(&format!("drain {} --force", played.forwarder.address())).await.unwrap();
    receives(&mut client, SERVICE_RESTART).await;
    drop(server);
    assert_eq!(in_time("the end", client.read(&mut [0])).await.unwrap(), 0);
    let address = client.local_addr().unwrap();
    drop(client);
    assert_eq!(played.forwarder.access_line(address).await["end"], "moved");
    assert_eq!(played.forwarder.stdout().lines().count(), 1);
}

#[tokio::test]
async fn socket_io_clients_that_began_by_polling_are_moved_in_a_drain() {
    let cluster = Cluster::shared().await;
    let flags = Some("--protocol websocket --check-timeout 20s");
    let mut fleet = Fleet::start(&cluster, StockServer::SocketIo, 1, flags).await;
    let listener = cluster.listener("--policy hash").await;
    let clients = Clients::socket_io(listener.port, 4);
    clients.arrive(fleet.ports()).await;
    fleet.add().await;
    cluster.zklb(&format!("drain 127.0.0.1:{}", fleet.ports()[0])).await.unwrap();
    eventually_eq("the clients", [0, 4], async || clients.counts(fleet.ports())).await;
}
