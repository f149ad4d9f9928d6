//! Faults that come in crowds cost bounded room, in the server and in its log.

use std::net::Ipv4Addr;
use std::time::Instant;

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use zklb_localzk::free_port;
use zklb_testkit::procfs::descriptors;
use zklb_testkit::{
    Cluster, Greeter, Pki, Runner, WorkServer, eventually, greeted, in_time, spread,
};

/// Connects from another address of the loopback network, sends `first`, and waits to be hung up on.
async fn stall(port: u16, first: &[u8]) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((Ipv4Addr::new(127, 0, 0, 2), 0).into()).unwrap();
    let mut stream = socket.connect((Ipv4Addr::LOCALHOST, port).into()).await.unwrap();
    let _ = stream.write_all(first).await;
    let _ = stream.read_to_end(&mut Vec::new()).await;
}

#[tokio::test]
async fn connections_that_never_finish_their_hello_make_room_for_real_clients() {
    let pki = Pki::default();
    for (server, client) in
        [(String::new(), String::new()), (pki.mutual("server"), pki.mutual("client"))]
    {
        let flags = format!("--max-handshakes 100 --hello-timeout 1h {server}");
        let mut command = WorkServer::unregistered_command(&flags);
        // Each thread may be closing a connection that has just lost its place.
        command.env("TOKIO_WORKER_THREADS", "1");
        let server = WorkServer::start(command, free_port().unwrap()).await;
        let idle = descriptors(&server);
        let port = server.port;
        let slow_but_honest = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let again_and_again = async |n: usize| {
            for _ in 0..1000 {
                stall(port, [&b""[..], b"\0\0\x10\0\x01ZK", b"\x16\x03\x01\x02\x00\x01"][n % 3])
                    .await;
            }
        };
        let real = async {
            server.logs("closing a connection from 127.0.0.2 that has not said hello").await;
            let runner =
                Runner::fixed(&server.address().to_string(), 6, &format!("--rate 20 {client}"));
            runner.landed().await;
            // The 2 are a connection that waits for a place among the handshakes, and one that is being closed.
            assert!(descriptors(&server) <= idle + 100 + 6 + 2, "{}", descriptors(&server));
            assert_eq!(runner.finish().await["failed"], 0);
        };
        tokio::select! {
            () = real => {}
            _ = join_all((0..200).map(again_and_again)) => panic!("the flood ended first"),
        }
        assert!(slow_but_honest.try_read(&mut [0]).is_err(), "another address has lost its place");
    }
}

#[tokio::test]
async fn a_fault_that_repeats_is_logged_within_a_rate_limit_that_counts_the_rest() {
    let pki = Pki::default();
    let began = Instant::now();
    let server = WorkServer::unregistered(&pki.mutual("server")).await;
    let mut faults = 0;
    eventually("a line that counts", async || {
        in_time(
            "refusals",
            join_all((0..100).map(|_| stall(server.port, b"GET / HTTP/1.1\r\n\r\n"))),
        )
        .await;
        faults += 100;
        server.stderr().contains("left_out=")
    })
    .await;
    let lines = server.stderr().matches("it does not speak TLS").count() as u64;
    assert!(
        lines <= 21 + began.elapsed().as_secs() && lines < faults,
        "{lines} lines of {faults} faults"
    );
}

#[tokio::test]
async fn nonsense_in_a_record_draws_no_traffic() {
    let cluster = Cluster::shared().await;
    let honest = Greeter::many(2).await;
    let odd = Greeter::start().await;
    for program in &honest {
        cluster
            .put_record(
                &program.port.to_string(),
                json!({"address": "127.0.0.1", "port": program.port}),
            )
            .await;
    }
    let nonsense = [
        json!({"connections": -5}),
        json!({"connections": 0.5}),
        json!({"connections": u32::MAX}),
        json!({"connections": 1e300}),
        json!({"weight": 0}),
        json!({"weight": -1}),
        json!({"weight": u32::MAX}),
        json!({"revision": u64::MAX}),
        json!({"ramp": -1}),
    ];
    for (n, ours) in nonsense.iter().enumerate() {
        cluster
            .put_record(
                &format!("odd-{n}"),
                json!({"address": "127.0.0.1", "port": odd.port, "zklb": ours}),
            )
            .await;
    }
    for port in [0, -1, i64::from(odd.port) + 65_536] {
        cluster
            .put_record(&format!("port{port}"), json!({"address": "127.0.0.1", "port": port}))
            .await;
    }
    let listener = cluster.listener("").await;
    let streams = join_all((0..40).map(|_| greeted(listener.port))).await;
    let on =
        |port| streams.iter().filter(|stream| stream.as_ref().unwrap().0 == port).count() as u32;
    assert_eq!(on(odd.port), 0);
    assert!(spread(&[on(honest[0].port), on(honest[1].port)]) <= 10);
    eventually("a warning each", async || listener.stderr().matches("skipping").count() == 12)
        .await;
}

/// The record has the most attractive numbers that are still valid, and the server's handshake tells the true ones.
#[tokio::test]
async fn a_record_with_false_numbers_for_a_framed_server_is_overruled_by_its_handshake() {
    let cluster = Cluster::shared().await;
    let servers = cluster.servers_with(3, "--no-rebalance").await;
    let too_good = json!({"protocol": "zklb/1", "connections": 0, "weight": 65_535, "revision": (1_u64 << 53) - 1});
    cluster
        .put_record(
            "too_good",
            json!({"address": "127.0.0.1", "port": servers[0].port, "zklb": too_good}),
        )
        .await;
    let runner = cluster.runner(90, "--rate 0");
    runner.landed().await;
    let counts = join_all(servers.iter().map(WorkServer::count)).await;
    assert!(spread(&counts) <= 6, "{counts:?}");
}
