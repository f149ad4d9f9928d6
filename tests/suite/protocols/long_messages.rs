//! Long payloads bypass a relay's state machine, which must keep its place all the same.

use fastrand::Rng;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use zklb_localzk::free_port;
use zklb_testkit::procfs::pipes_and_others;
use zklb_testkit::{Cluster, Signal, in_time};

use crate::departures::{GOAWAY, SETTINGS, receives};

/// The client's first bytes and the server's, a message of the server, and the start of the goodbye.
struct Dialect {
    name: &'static str,
    opening: [&'static [u8]; 2],
    header: fn(usize) -> Vec<u8>,
    goodbye: &'static [u8],
}

const DIALECTS: [Dialect; 3] = [
    Dialect {
        name: "http2",
        opening: [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x01\x05\0\0\0\x01", SETTINGS],
        header: |length| [&(length as u32).to_be_bytes()[1..], b"\0\0\0\0\0\x01"].concat(),
        goodbye: GOAWAY,
    },
    Dialect {
        name: "websocket",
        opening: [b"GET / HTTP/1.1\r\n\r\n", b"HTTP/1.1 101 Go\r\nSec-WebSocket-Accept: x\r\n\r\n"],
        header: |length| [&b"\x82\x7f"[..], &(length as u64).to_be_bytes()].concat(),
        goodbye: b"\x88\x02\x03\xf4",
    },
    Dialect {
        name: "mqtt",
        opening: [b"\x10\x0e\0\x04MQTT\x05\x02\0\x3c\0\0\x01c", b"\x20\x03\0\0\0"],
        header: |it| vec![0x30, it as u8 | 0x80, (it >> 7) as u8 | 0x80, (it >> 14) as u8],
        goodbye: b"\xe0\x0b\x9c",
    },
];

#[tokio::test]
async fn long_and_short_messages_arrive_whole_and_the_goodbye_follows_the_last() {
    let cluster = Cluster::shared().await;
    let mut rng = Rng::with_seed(1);
    for Dialect { name, opening: [request, response], header, goodbye } in DIALECTS {
        let program = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let flags = format!(
            "--forward {} --plain --protocol {name} --check-tcp --check-interval 1h",
            program.local_addr().unwrap().port()
        );
        let forwarder = cluster.server_on(free_port().unwrap(), &flags).await;
        cluster.reaches(forwarder.port, "up").await;
        let mut client = TcpStream::connect(("127.0.0.1", forwarder.port)).await.unwrap();
        client.write_all(request).await.unwrap();
        let mut server = first_to_speak(&program).await;
        receives(&mut server, request).await;
        let (pipes, _) = pipes_and_others(&forwarder);

        let mut output = response.to_vec();
        for _ in 0..60 {
            let longest = rng.choice([10, 600, 20_000, 70_000, 1_500_000]).unwrap();
            let length = rng.usize(..longest);
            output.extend(header(length));
            output.extend(std::iter::repeat_with(|| rng.u8(..)).take(length));
        }
        output.extend(header(300_000));
        output.resize(output.len() + 300_000, 0);
        let (before_stop, rest) = output.split_at(output.len() - 100_000);
        pass(before_stop, &mut server, &mut client, &mut rng).await;
        assert!(pipes_and_others(&forwarder).0 > pipes, "{name}: nothing was spliced");

        forwarder.signal(Signal::TERM);
        cluster.reaches(forwarder.port, "draining").await;
        pass(rest, &mut server, &mut client, &mut rng).await;
        receives(&mut client, goodbye).await;
    }
}

/// The first connection that is no health check.
async fn first_to_speak(program: &TcpListener) -> TcpStream {
    loop {
        let (connection, _) = in_time("a connection", program.accept()).await.unwrap();
        if connection.peek(&mut [0]).await.is_ok_and(|read| read > 0) {
            return connection;
        }
    }
}

/// Writes `bytes` in pieces of any size, and checks that they arrive.
async fn pass(bytes: &[u8], from: &mut TcpStream, to: &mut TcpStream, rng: &mut Rng) {
    let write = async {
        let mut rest = bytes;
        while !rest.is_empty() {
            let longest = rng.choice([3, 1000, 500_000]).unwrap();
            let piece = rest.split_off(..rng.usize(1..=longest).min(rest.len())).unwrap();
            from.write_all(piece).await.unwrap();
            tokio::task::yield_now().await;
        }
    };
    let mut arrived = vec![0; bytes.len()];
    let ((), read) = tokio::join!(write, in_time("the messages", to.read_exact(&mut arrived)));
    assert!(read.is_ok() && arrived == bytes, "{read:?}");
}
