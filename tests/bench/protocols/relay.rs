//! What following a protocol's frames costs a forwarder, beside one that relays the same bytes blindly.

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::server::TcpIncoming;
use zklb_testkit::Cluster;
use zklb_testkit::procfs::thread_time;
use zklb_testkit::stock::serve_tonic;

use super::tonic_client::{call, channel};
use crate::bare;
use crate::effort::rounds;
use crate::table::Table;

/// The contenders are within a few percent of each other, which only many short rounds resolve.
const ROUNDS: u32 = 21;

/// On each connection, one small request after another is answered with one message.
#[derive(Clone, Copy)]
struct Load {
    unit: &'static str,
    connections: u32,
    requests: u32,
    reply_size: usize,
}

const SMALL: Load =
    Load { unit: "request with 64 B in reply", connections: 50, requests: 100, reply_size: 64 };
const BULK: Load =
    Load { unit: "reply of 1 MB", connections: 1, requests: 100, reply_size: 1_000_000 };

pub async fn run() -> Table {
    let mut table = Table::new("a forwarder's one thread, behind a listener");
    let cluster = Cluster::start(1).await;
    for load in [SMALL, BULK] {
        let (port, socket) = listen().await;
        tokio::spawn(serve_tonic(port, TcpIncoming::from(socket).with_nodelay(Some(true))));
        compare(&mut table, &cluster, "grpc", load, port, async |port| {
            let channel = channel(port);
            for _ in 0..load.requests {
                call(&channel, "/test.Load/Fill", load.reply_size.to_string()).await.unwrap();
            }
        })
        .await;

        for (protocol, script) in
            [("websocket", Script::websocket(load)), ("mqtt", Script::mqtt(load))]
        {
            let (port, socket) = listen().await;
            tokio::spawn(script.clone().serve(socket));
            let client = async |port| script.play(port, load.requests).await;
            compare(&mut table, &cluster, protocol, load, port, client).await;
        }
    }
    table
}

async fn listen() -> (u16, TcpListener) {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (socket.local_addr().unwrap().port(), socket)
}

/// `client` makes the requests of one connection, to the port that it is given.
async fn compare(
    table: &mut Table,
    cluster: &Cluster,
    protocol: &str,
    load: Load,
    program: u16,
    client: impl AsyncFn(u16),
) {
    let mut contenders = Vec::new();
    for (who, flags) in [("--protocol", &*format!("--protocol {protocol}")), ("without", "")] {
        let common = format!("--service relay-{} --threads 1", fastrand::u32(..));
        let flags = format!("{common} {flags} --check-tcp --check-interval 1h");
        let forwarder = cluster.forward(program, &flags).await;
        contenders.push((who, forwarder, cluster.listener(&common).await));
    }
    let measure = format!("{protocol}: µs of CPU per {}", load.unit);
    for _ in rounds(ROUNDS) {
        for (who, forwarder, listener) in &contenders {
            let before = thread_time(forwarder);
            join_all((0..load.connections).map(|_| client(listener.port))).await;
            let used = thread_time(forwarder).saturating_sub(before).as_secs_f64();
            table.add(&measure, who, used * 1e6 / f64::from(load.connections * load.requests));
        }
        contenders.reverse();
    }
    // A forwarder that took the bytes for another protocol would not have followed them.
    for (_, forwarder, _) in &contenders {
        assert!(!forwarder.stderr().contains("WARN"), "{}", forwarder.stderr());
    }
}

/// What a client says and its server answers: the handshake once, and then the exchange again and again.
#[derive(Clone)]
struct Script {
    handshake: [Vec<u8>; 2],
    exchange: [Vec<u8>; 2],
}

impl Script {
    fn websocket(load: Load) -> Self {
        const UPGRADE: &str = "Upgrade: websocket\r\nConnection: Upgrade";
        let request = format!(
            "GET / HTTP/1.1\r\nHost: 127.0.0.1\r\n{UPGRADE}\r\nSec-WebSocket-Version: 13\r\n\
             Sec-WebSocket-Key: emtsYiBiZW5jaG1hcmtzIQ==\r\n\r\n"
        );
        let response = format!(
            "HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}\r\n\
             Sec-WebSocket-Accept: CYZBnyK7OTWLAGn4hZa4XiUzBJ8=\r\n\r\n"
        );
        let masked = [&[0x82, 0x80 | 16, 1, 2, 3, 4][..], &[b'x'; 16]].concat();
        let mut reply = match load.reply_size {
            size @ ..126 => vec![0x82, size as u8],
            size @ ..0x1_0000 => [&[0x82, 126][..], &(size as u16).to_be_bytes()].concat(),
            size => [&[0x82, 127][..], &(size as u64).to_be_bytes()].concat(),
        };
        reply.resize(reply.len() + load.reply_size, b'x');
        Self { handshake: [request.into(), response.into()], exchange: [masked, reply] }
    }

    /// MQTT 5, where each side publishes at QoS 0 to the topic `t`.
    fn mqtt(load: Load) -> Self {
        let packet = |kind: u8, body: &[u8]| {
            let mut packet = vec![kind];
            let mut length = body.len();
            while length >= 0x80 {
                packet.push(length as u8 | 0x80);
                length >>= 7;
            }
            packet.push(length as u8);
            [&packet, body].concat()
        };
        let publish = |size| packet(0x30, &[&b"\0\x01t\0"[..], &vec![b'x'; size]].concat());
        let connect = packet(0x10, b"\0\x04MQTT\x05\x02\0\x3c\0\0\x01c");
        Self {
            handshake: [connect, packet(0x20, &[0, 0, 0])],
            exchange: [publish(16), publish(load.reply_size)],
        }
    }

    fn steps(&self) -> impl Iterator<Item = &[Vec<u8>; 2]> {
        [&self.handshake].into_iter().chain(std::iter::repeat(&self.exchange))
    }

    async fn serve(self, socket: TcpListener) {
        loop {
            tokio::spawn(self.clone().answer(socket.accept().await.unwrap().0));
        }
    }

    async fn answer(self, mut stream: TcpStream) -> std::io::Result<()> {
        stream.set_nodelay(true)?;
        let mut heard = Vec::new();
        for [request, reply] in self.steps() {
            heard.resize(request.len(), 0);
            stream.read_exact(&mut heard).await?;
            stream.write_all(reply).await?;
        }
        Ok(())
    }

    async fn play(&self, port: u16, requests: u32) {
        let mut stream = bare::connect(port).await;
        let mut heard = Vec::new();
        for [request, reply] in self.steps().take(1 + requests as usize) {
            stream.write_all(request).await.unwrap();
            heard.resize(reply.len(), 0);
            stream.read_exact(&mut heard).await.unwrap();
            assert!(heard == *reply);
        }
    }
}
