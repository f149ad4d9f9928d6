//! Peers that break the protocol cost their own connection, and nothing else.

use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use zklb_client::Client;
use zklb_testkit::{Runner, WorkServer, eventually, hello, in_time, shake_hands};
use zklb_wire::{Ask, Frame, GoodbyeReason, Hello, Link, LinkError, Reason};

const HEARTBEAT: Duration = Duration::from_millis(200);

fn bytes_of(frame: Frame) -> Vec<u8> {
    let mut bytes = BytesMut::new();
    frame.encode(&mut bytes);
    bytes.into()
}

/// A server with one honest session under load, which must come through untouched.
struct Target {
    server: WorkServer,
    honest: Runner,
}

impl Target {
    async fn start() -> Self {
        let server = WorkServer::unregistered("--hello-timeout 1s").await;
        let honest = Runner::fixed(&server.address().to_string(), 1, "--rate 50 --no-retry");
        honest.landed().await;
        Self { server, honest }
    }

    async fn dial(&self) -> TcpStream {
        TcpStream::connect(("127.0.0.1", self.server.port)).await.unwrap()
    }

    async fn session(&self) -> TcpStream {
        let mut stream = self.dial().await;
        stream.write_all(&bytes_of(Frame::from(hello(Ask::ANY_LOAD, HEARTBEAT)))).await.unwrap();
        let mut welcome = vec![0; stream.read_u32().await.unwrap() as usize];
        stream.read_exact(&mut welcome).await.unwrap();
        stream
    }

    async fn finish_unharmed(self) {
        self.server.holds(1).await;
        assert_eq!(self.honest.finish_unharmed().await["failovers"], 0);
    }
}

/// The last frame other than a pong before the server hangs up.
async fn last_frame(stream: TcpStream) -> Option<Frame> {
    let mut link = Link::new(stream, 1 << 20);
    let mut last = None;
    while let Ok(frame) = in_time("the server to hang up", link.recv()).await {
        last = Some(frame).filter(|frame| *frame != Frame::Pong).or(last);
    }
    last
}

#[tokio::test]
async fn whatever_is_not_a_good_hello_is_refused_by_name_and_never_counted() {
    let target = Target::start().await;
    let good = hello(Ask::ANY_LOAD, HEARTBEAT);
    let of = |hello: Hello| bytes_of(Frame::from(hello));
    let revision =
        async || match shake_hands(target.server.port, hello(Ask::COUNT, HEARTBEAT)).await.1 {
            Frame::Refusal { count, .. } => count.revision,
            other => panic!("{other:?}"),
        };
    let before = revision().await;
    for (input, cause) in [
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(), "over the limit"),
        (b"\x16\x03\x01\x02\x00\x01".to_vec(), "over the limit"),
        (vec![0; 64], "malformed"),
        (b"\0\0\0\x06\x01ZKLB\x02".to_vec(), "version 2"),
        (bytes_of(Frame::Ping), "must be a hello"),
        (Vec::new(), "no handshake within 1s"),
        (of(good.clone())[..20].to_vec(), "no handshake within 1s"),
        (of(Hello { heartbeat: Duration::ZERO, ..good.clone() }), "heartbeat must be"),
        (of(Hello { service: "other".into(), ..good.clone() }), "a server of work"),
    ] {
        let mut stream = target.dial().await;
        stream.write_all(&input).await.unwrap();
        let last = last_frame(stream).await;
        assert!(
            matches!(&last, Some(Frame::Refusal { message, .. }) if message.contains(cause)),
            "{cause}: {last:?}"
        );
    }
    assert_eq!(revision().await, before);
    target.finish_unharmed().await;
}

#[tokio::test]
async fn a_bad_frame_in_a_session_ends_that_session() {
    let target = Target::start().await;
    for input in [
        &b"\x7f\xff\xff\xff"[..],
        b"\0\0\0\x01\xee",
        b"\0\0\0\x03\x06id",
        &bytes_of(Frame::Push("".into())),
    ] {
        let mut stream = target.session().await;
        stream.write_all(input).await.unwrap();
        let last = last_frame(stream).await;
        assert!(
            matches!(last, Some(Frame::Goodbye { reason: GoodbyeReason::Violation, .. })),
            "{last:?}"
        );
    }

    let mut truncated = target.session().await;
    truncated.write_all(b"\0\0\x10\0\x06half").await.unwrap();
    drop(truncated);

    let mut never_finished = target.session().await;
    never_finished.write_all(b"\0\x70\0\0\x06").await.unwrap();
    eventually("the trickle to be cut off", async || never_finished.write_u8(0).await.is_err())
        .await;
    target.finish_unharmed().await;
}

#[tokio::test]
async fn a_peer_that_never_reads_is_pushed_back_and_then_dropped() {
    let target = Target::start().await;
    let request = bytes_of(Frame::Request {
        id: 1,
        timeout: None,
        metadata: Default::default(),
        payload: vec![0; 64 * 1024].into(),
    });
    let mut stream = target.session().await;
    let mut taken = 0;
    while in_time("the server to hang up", stream.write_all(&request)).await.is_ok() {
        taken += request.len();
        assert!(taken < 128 << 20, "the server takes input without bound");
    }
    target.finish_unharmed().await;
}

#[tokio::test]
async fn a_seat_counts_until_it_is_given_back_or_expires() {
    let server = WorkServer::unregistered("--max-connections 1 --hello-timeout 2s").await;
    let ask = async |ask| shake_hands(server.port, hello(ask, HEARTBEAT)).await;

    let (given_back, answer) = ask(Ask::ANY_SEAT).await;
    assert!(matches!(answer, Frame::Seat { count, .. } if count.connections == 1));
    assert!(matches!(ask(Ask::ANY_LOAD).await.1, Frame::Refusal { reason: Reason::Full, .. }));
    drop(given_back);
    server.holds(0).await;

    let (mut forgotten, _) = ask(Ask::ANY_SEAT).await;
    assert!(matches!(forgotten.recv().await, Ok(Frame::Refusal { .. })));
    assert!(matches!(forgotten.recv().await, Err(LinkError::Closed)));
    assert_eq!(server.count().await, 0);
}

#[tokio::test]
async fn a_client_names_a_server_that_speaks_something_else() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::builder(vec![listener.local_addr().unwrap().into()]);
    let client = client.connect_timeout(Duration::from_secs(1)).build();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let _ = stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await;
            let _ = stream.read_to_end(&mut Vec::new()).await;
        }
    });
    let error = client.connect().await.unwrap_err().to_string();
    assert!(error.contains("does not speak the zklb protocol"), "{error}");
}
