//! The client on HAProxy's side: one connection for each session, and a new one the moment that it fails.

use std::time::Duration;

use bytes::Bytes;
use tokio::net::TcpStream;
use zklb_testkit::hello;
use zklb_wire::{Ask, Frame, Link, LinkError, Role};

pub struct Redialer {
    port: u16,
    heartbeat: Duration,
    link: Link<TcpStream>,
}

impl Redialer {
    pub async fn connect(port: u16, heartbeat: Duration) -> Self {
        loop {
            if let Some(link) = dial(port, heartbeat).await {
                return Self { port, heartbeat, link };
            }
        }
    }

    /// Keeps the link up, and ends when it fails. Safe to cancel.
    pub async fn failure(&mut self) {
        while self.link.recv().await.is_ok() {}
    }

    pub async fn redial(&mut self) {
        *self = Self::connect(self.port, self.heartbeat).await;
    }

    pub async fn call(&mut self, payload: Bytes) -> Result<Frame, LinkError> {
        self.link.queue(Frame::Request {
            id: 1,
            timeout: None,
            metadata: Default::default(),
            payload,
        });
        self.link.recv().await
    }
}

async fn dial(port: u16, heartbeat: Duration) -> Option<Link<TcpStream>> {
    let socket = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
    socket.set_nodelay(true).ok()?;
    let mut link = Link::new(socket, 1 << 20);
    link.queue(Frame::from(hello(Ask::ANY_LOAD, heartbeat)));
    let Ok(Frame::Welcome { .. }) = link.recv().await else { return None };
    link.open(Role::Client, heartbeat, 1 << 20, tokio::time::Instant::now());
    Some(link)
}
