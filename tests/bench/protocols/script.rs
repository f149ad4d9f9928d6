//! Clients and servers that speak just enough HTTP/2, WebSocket or MQTT to be followed, at next to no cost of their own.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::bare;

/// A socket for a server in this process, and its port.
pub async fn listen() -> (u16, TcpListener) {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (socket.local_addr().unwrap().port(), socket)
}

/// What a client says and its server answers: the handshake once, and then the exchange again and again.
#[derive(Clone)]
pub struct Script {
    handshake: [Vec<u8>; 2],
    exchange: [Vec<u8>; 2],
}

impl Script {
    pub fn websocket(reply_size: usize) -> Self {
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
        let mut reply = match reply_size {
            size @ ..126 => vec![0x82, size as u8],
            size @ ..0x1_0000 => [&[0x82, 126][..], &(size as u16).to_be_bytes()].concat(),
            size => [&[0x82, 127][..], &(size as u64).to_be_bytes()].concat(),
        };
        reply.resize(reply.len() + reply_size, b'x');
        Self { handshake: [request.into(), response.into()], exchange: [masked, reply] }
    }

    /// HTTP/2 with one endless call, whose replies come in frames of the usual 16 KiB and wait for no flow control.
    pub fn http2(reply_size: usize) -> Self {
        let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
            let length = (payload.len() as u32).to_be_bytes();
            [&length[1..], &[kind, flags, 0, 0, 0, stream], payload].concat()
        };
        let data = |payload: &[u8]| frame(0, 0, 1, payload);
        let open = |headers: &[u8]| [frame(4, 0, 0, &[]), frame(1, 4, 1, headers)].concat();
        let request =
            [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &open(&[0x83, 0x84, 0x86])].concat();
        let reply = vec![b'x'; reply_size].chunks(16 * 1024).flat_map(data).collect();
        Self { handshake: [request, open(&[0x88])], exchange: [data(&[b'x'; 16]), reply] }
    }

    /// MQTT 5, where each side publishes at QoS 0 to the topic `t`.
    pub fn mqtt(reply_size: usize) -> Self {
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
            exchange: [publish(16), publish(reply_size)],
        }
    }

    fn steps(&self) -> impl Iterator<Item = &[Vec<u8>; 2]> {
        [&self.handshake].into_iter().chain(std::iter::repeat(&self.exchange))
    }

    pub async fn serve(self, socket: TcpListener) {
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

    /// Returns the connection, which is still open.
    pub async fn play(&self, port: u16, requests: u32) -> TcpStream {
        let mut stream = bare::connect(port).await;
        let mut heard = Vec::new();
        for [request, reply] in self.steps().take(1 + requests as usize) {
            stream.write_all(request).await.unwrap();
            heard.resize(reply.len(), 0);
            stream.read_exact(&mut heard).await.unwrap();
            assert!(heard == *reply);
        }
        stream
    }
}
