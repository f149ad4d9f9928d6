//! A forwarder that asks clients to leave, or takes any client, as seen in the bytes.

use std::io::ErrorKind;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use zklb_testkit::{
    Cluster, Greeter, ListenerProcess, Signal, WorkServer, eventually, greeted, in_time,
};

use crate::streams::{echoes, is_reset};

pub(crate) const SETTINGS: &[u8] = b"\0\0\0\x04\0\0\0\0\0";
pub(crate) const GOAWAY: &[u8] = b"\0\0\x08\x07\0\0\0\0\0\x7f\xff\xff\xff\0\0\0\0";
pub(crate) const UPGRADE: &[u8] = b"HTTP/1.1 101 OK\r\nSec-WebSocket-Accept: x\r\n\r\n";
pub(crate) const SERVICE_RESTART: &[u8] = b"\x88\x02\x03\xf4";

/// A plain forwarder, and the port of a program that the test plays itself.
struct Fixture {
    cluster: Cluster,
    program: TcpListener,
    forwarder: WorkServer,
}

impl Fixture {
    async fn start(flags: &str) -> Self {
        let cluster = Cluster::shared().await;
        let program = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let forwarder = cluster
            .forward(program.local_addr().unwrap().port(), &format!("--plain --check-tcp {flags}"))
            .await;
        Self { cluster, program, forwarder }
    }

    /// A client's end and the program's, once the program's `opening` has arrived.
    async fn connect(&self, opening: &[u8]) -> [TcpStream; 2] {
        let mut client = TcpStream::connect(("127.0.0.1", self.forwarder.port)).await.unwrap();
        let (mut server, _) = in_time("the connection", self.program.accept()).await.unwrap();
        server.write_all(opening).await.unwrap();
        receives(&mut client, opening).await;
        [client, server]
    }

    /// Drains the forwarder, naming it by its program's address.
    async fn drain(&self) {
        self.cluster
            .zklb(&format!("drain {} --force", self.program.local_addr().unwrap()))
            .await
            .unwrap();
    }
}

pub(crate) async fn receives(stream: &mut TcpStream, expected: &[u8]) {
    let mut bytes = vec![0; expected.len()];
    in_time("the bytes", stream.read_exact(&mut bytes)).await.unwrap();
    assert!(bytes == expected, "{}", bytes[..bytes.len().min(99)].escape_ascii());
}

#[tokio::test]
async fn a_goaway_waits_for_the_end_of_a_frame_and_only_a_stop_cuts_a_client_that_stays() {
    let fixture = Fixture::start("--protocol http2 --drain-timeout 1s").await;
    let header = b"\x0f\x42\x40\0\0\0\0\0\x01";
    let payload = vec![7; 1_000_000];
    let [mut in_frame, mut sender] = fixture.connect(&[SETTINGS, header].concat()).await;
    let [mut idle, mut server] = fixture.connect(SETTINGS).await;
    let [mut foreign, mut other] = fixture.connect(b"HTTP/1.1 400 Bad Request\r\n").await;
    let _another = fixture.connect(b"HTTP/1.1 400 Bad Request\r\n").await;

    fixture.drain().await;
    receives(&mut idle, GOAWAY).await;
    // For a second the GOAWAY would wait for a quiet moment, and not only for the end of the frame.
    tokio::time::sleep(std::time::Duration::from_millis(1200)).await;
    let sent = [&payload, &header[..4]].concat();
    let expected = [&payload, GOAWAY, &header[..4]].concat();
    let (written, ()) = tokio::join!(sender.write_all(&sent), receives(&mut in_frame, &expected));
    written.unwrap();

    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    server.write_all(SETTINGS).await.unwrap();
    receives(&mut idle, SETTINGS).await;
    other.write_all(b"still here").await.unwrap();
    receives(&mut foreign, b"still here").await;
    assert_eq!(fixture.forwarder.stderr().matches("does not speak HTTP/2").count(), 1);

    fixture.forwarder.signal(Signal::TERM);
    is_reset(&mut idle).await;
}

#[tokio::test]
async fn a_drain_ends_though_a_silent_client_never_answers_its_last_goodbye() {
    let fixture = Fixture::start("--protocol websocket --keepalive 1h").await;
    let [mut client, mut server] = fixture.connect(UPGRADE).await;
    fixture.drain().await;
    receives(&mut client, SERVICE_RESTART).await;
    for peer in [&mut client, &mut server] {
        assert_eq!(in_time("the end", peer.read(&mut [0])).await.unwrap(), 0);
    }
}

#[tokio::test]
async fn a_drain_waits_for_a_client_that_has_stopped_reading_and_it_may_write_when_it_goes_on() {
    let fixture = Fixture::start("--protocol http2").await;
    let call = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x01\x05\0\0\0\x01";
    let window_update = b"\0\0\x04\x08\0\0\0\0\0\0\x01\0\0";
    // The first fits into the client's socket, and the second waits in the forwarder's.
    let download = async |size: u32| {
        let [mut client, mut server] = fixture.connect(SETTINGS).await;
        client.write_all(call).await.unwrap();
        receives(&mut server, call).await;
        let header = [&size.to_be_bytes()[1..], b"\0\x01\0\0\0\x01"].concat();
        let answer = [header, vec![7; size as usize]].concat();
        in_time("the answer to leave", server.write_all(&answer)).await.unwrap();
        (client, server, answer)
    };
    let downloads = [download(20_000).await, download(600_000).await];
    fixture.drain().await;
    // Longer than the two goodbyes take, and the time that a client then has to hang up.
    tokio::time::sleep(std::time::Duration::from_secs(8)).await;
    assert!(fixture.cluster.published().await[0].1 >= 1);

    for (mut client, _server, answer) in downloads {
        for piece in answer.chunks(5000) {
            client.write_all(window_update).await.unwrap();
            receives(&mut client, piece).await;
        }
    }
}

#[tokio::test]
async fn a_broker_is_spared_the_will_even_if_its_forwarder_stops_with_a_publish_unacknowledged() {
    let fixture = Fixture::start("--protocol mqtt --drain-timeout 5s").await;
    let [mut client, mut broker] = fixture.connect(b"\x20\x02\0\0").await;
    let publish = b"\x32\x05\0\x01t\0\x01";
    broker.write_all(publish).await.unwrap();
    receives(&mut client, publish).await;
    fixture.forwarder.signal(Signal::TERM);
    receives(&mut broker, b"\xe0\0").await;
    assert_eq!(in_time("the end", client.read(&mut [0])).await.unwrap(), 0);
}

#[tokio::test]
async fn a_move_that_is_still_waiting_is_called_off_with_its_drain() {
    let fixture = Fixture::start("--protocol websocket").await;
    let [mut client, mut server] = fixture.connect(UPGRADE).await;
    let [mut idle, _its_server] = fixture.connect(UPGRADE).await;
    let request = b"\x81\x81\0\0\0\0?";
    client.write_all(request).await.unwrap();
    receives(&mut server, request).await;
    fixture.drain().await;
    receives(&mut idle, SERVICE_RESTART).await;

    let program = fixture.program.local_addr().unwrap();
    fixture.cluster.zklb(&format!("undrain {program}")).await.unwrap();
    fixture.forwarder.logs("accepting connections on").await;
    for _ in 0..2 {
        server.write_all(b"\x81\x01!").await.unwrap();
        receives(&mut client, b"\x81\x01!").await;
        // Longer than a goodbye waits for a quiet moment.
        tokio::time::sleep(std::time::Duration::from_millis(1200)).await;
    }
}

#[tokio::test]
async fn a_relay_that_is_killed_resets_both_peers_so_that_half_an_upload_does_not_look_whole() {
    for is_listener_killed in [true, false] {
        let fixture = Fixture::start("").await;
        let listener = fixture.cluster.listener("").await;
        let mut client = TcpStream::connect(("127.0.0.1", listener.port)).await.unwrap();
        client.write_all(b"the first half").await.unwrap();
        let (mut server, _) = in_time("the connection", fixture.program.accept()).await.unwrap();
        receives(&mut server, b"the first half").await;
        let relay = if is_listener_killed { &listener.process } else { &fixture.forwarder.process };
        relay.signal(Signal::KILL);
        is_reset(&mut server).await;
        is_reset(&mut client).await;
    }
}

#[tokio::test]
async fn an_http2_client_that_waits_for_the_server_to_hang_up_is_let_go_after_its_last_call() {
    let fixture = Fixture::start("--protocol grpc --drain-timeout 1m").await;
    let [mut client, mut server] = fixture.connect(SETTINGS).await;
    let call = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x01\x05\0\0\0\x01";
    client.write_all(call).await.unwrap();
    receives(&mut server, call).await;
    fixture.drain().await;
    receives(&mut client, GOAWAY).await;

    // Longer than a connection with no call is kept.
    tokio::time::sleep(std::time::Duration::from_millis(1200)).await;
    let answer = b"\0\0\0\x01\x05\0\0\0\x01";
    server.write_all(answer).await.unwrap();
    receives(&mut client, &[answer, &GOAWAY[..9], b"\0\0\0\x01\0\0\0\0"].concat()).await;
    assert_eq!(client.read_to_end(&mut Vec::new()).await.unwrap(), 0);
    client.write_all(b"\0\0\0\x01\x05\0\0\0\x03").await.unwrap();
    drop(client);
    assert_eq!(server.read_to_end(&mut Vec::new()).await.unwrap(), 0, "a late call must not run");
}

#[tokio::test]
async fn a_websocket_gets_nothing_after_its_close_frame_and_plain_http_is_left_alone() {
    let fixture = Fixture::start("--protocol websocket").await;
    let [mut client, mut server] = fixture.connect(UPGRADE).await;
    let [mut browser, mut site] = fixture.connect(b"HTTP/1.1 200 OK\r\n\r\n").await;
    fixture.drain().await;
    receives(&mut client, SERVICE_RESTART).await;

    client.write_all(b"its own close").await.unwrap();
    receives(&mut server, b"its own close").await;
    server.write_all(SERVICE_RESTART).await.unwrap();
    drop(server);
    assert_eq!(client.read_to_end(&mut Vec::new()).await.unwrap(), 0);
    site.write_all(b"page").await.unwrap();
    receives(&mut browser, b"page").await;
    assert!(!fixture.forwarder.stderr().contains("does not speak"));
}

#[tokio::test]
async fn a_plain_forwarder_refuses_while_it_drains_or_its_program_is_down() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let port = program.port;
    let address = format!("127.0.0.1:{}", program.port);
    let forwarder = cluster.forward(port, "--plain --check-interval 50ms").await;
    assert!(
        cluster
            .zklb("status")
            .await
            .unwrap()
            .contains(&format!("{address}  up, forwarded for any client"))
    );
    let is_refused = async || {
        let dial = TcpStream::connect(("127.0.0.1", forwarder.port)).await;
        dial.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    };
    let is_served = async || greeted(forwarder.port).await.is_ok();
    let (_, mut stream) = greeted(forwarder.port).await.unwrap();
    cluster.listener("").await.open(1).await;

    cluster.zklb(&format!("drain localhost:{port} --force")).await.unwrap();
    assert!(is_refused().await);
    echoes(&mut stream).await;
    cluster.zklb(&format!("undrain {address}")).await.unwrap();
    eventually("its port to open", is_served).await;

    drop(program);
    eventually("its port to close", is_refused).await;
    let _program = Greeter::on("127.0.0.1", port).await;
    eventually("its port to open", is_served).await;
}

#[tokio::test]
async fn the_clients_address_passes_through_proxy_headers_of_either_version_however_they_are_split()
{
    let fixture = Fixture::start("--accept-proxy --proxy-protocol").await;
    let named = async || {
        let mut server = fixture.program.accept().await.unwrap().0;
        let mut header = [0; 28];
        server.read_exact(&mut header).await.unwrap();
        receives(&mut server, b"hello").await;
        (header[16..20].to_vec(), u16::from_be_bytes([header[24], header[25]]))
    };
    let connect = async |port| TcpStream::connect(("127.0.0.1", port)).await.unwrap();

    for size in [1, 7, 99] {
        let mut client = connect(fixture.forwarder.port).await;
        client.set_nodelay(true).unwrap();
        for piece in b"PROXY TCP4 192.0.2.7 192.0.2.8 1234 80\r\nhello".chunks(size) {
            client.write_all(piece).await.unwrap();
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
        assert_eq!(in_time("the header", named()).await, (vec![192, 0, 2, 7], 1234));
    }
    // A listener dials an IP address on its relay's thread, and a name by a search.
    for host in ["127.0.0.1", "localhost"] {
        let listener = ListenerProcess::fixed(
            &format!("{host}:{}", fixture.forwarder.port),
            "--proxy-protocol",
        )
        .await;
        let mut client = connect(listener.port).await;
        client.write_all(b"hello").await.unwrap();
        assert_eq!(
            in_time("the header", named()).await,
            (vec![127, 0, 0, 1], client.local_addr().unwrap().port())
        );
    }
    connect(fixture.forwarder.port).await.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
    fixture.forwarder.logs("does not begin with a PROXY header").await;
}
