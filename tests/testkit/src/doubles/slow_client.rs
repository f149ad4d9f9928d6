//! Clients that make a server hold memory.

use std::future::pending;
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::AsyncWriteExt;
use zklb_wire::{Ask, Frame};

use crate::doubles::peer::{hello, shake_hands};

/// A heartbeat so long that no test lasts until the server gives a silent client up.
const HEARTBEAT: Duration = Duration::from_secs(60);

/// How a client keeps the server's buffers occupied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlowClient {
    /// Sends all of a request but its last byte.
    NeverFinishes,
    /// Sends three requests, and reads no reply.
    NeverReads,
}

impl SlowClient {
    /// Behaves in this way towards the server on `port`, with requests of `size` bytes, until the future is dropped.
    pub async fn run(self, port: u16, size: usize) {
        let (mut socket, _) =
            shake_hands(port, hello(Ask::ANY_LOAD, HEARTBEAT)).await.0.into_parts();
        let mut bytes = BytesMut::new();
        let request = Frame::Request {
            id: 1,
            timeout: None,
            metadata: Default::default(),
            payload: vec![0; size].into(),
        };
        request.encode(&mut bytes);
        let parts = match self {
            Self::NeverFinishes => vec![&bytes[..bytes.len() - 1]],
            Self::NeverReads => vec![&bytes[..]; 3],
        };
        for part in parts {
            let _ = socket.write_all(part).await;
        }
        pending().await
    }
}
