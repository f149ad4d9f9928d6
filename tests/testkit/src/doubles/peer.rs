//! Speaking the protocol frame by frame, as no well-behaved client would.

use std::time::Duration;

use tokio::net::TcpStream;
use zklb_wire::{Ask, Frame, Hello, Link, SessionId};

use crate::wait::in_time;

/// A hello for any service.
pub fn hello(ask: Ask, heartbeat: Duration) -> Hello {
    Hello {
        session: SessionId::from_bytes([1; 16]),
        heartbeat,
        ask,
        service: String::new(),
        zone: String::new(),
        state: Default::default(),
        stream: None,
        capabilities: Default::default(),
        key: None,
    }
}

/// Says `hello` to the server on `port`, and returns its answer.
pub async fn shake_hands(port: u16, hello: Hello) -> (Link<TcpStream>, Frame) {
    let mut link = Link::new(TcpStream::connect(("127.0.0.1", port)).await.unwrap(), 8 << 20);
    link.queue(Frame::from(hello));
    let answer = in_time("the answer to a hello", link.recv()).await.unwrap();
    (link, answer)
}

/// The number of sessions on the server at `port`, asked of the server itself and not of ZooKeeper.
pub async fn true_count(port: u16) -> u32 {
    match shake_hands(port, hello(Ask::COUNT, Duration::from_secs(1))).await.1 {
        Frame::Refusal { count, .. } => count.connections,
        other => panic!("a count was answered with {other:?}"),
    }
}
