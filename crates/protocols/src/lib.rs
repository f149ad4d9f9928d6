//! Asking a stock client to reconnect, in its own protocol and at the moment that loses least.
//!
//! This is for zklb's own crates. Only what those re-export is kept from release to release.
//!
//! A [`Follower`] is a state machine with no I/O, to which the time is passed in. Every byte of a connection goes
//! through [`Follower::pass`], in both directions. The follower decides what is sent on, what is dropped and what is
//! inserted, so a caller cannot send a byte that it has not seen.

mod cursor;
mod dialect;
mod follower;
mod http2;
mod mqtt;
mod saved;
mod timing;
mod websocket;

use std::fmt;

pub use dialect::{Insertion, Peer, Phase, Readiness};
pub use follower::{Follower, LINGERING_CLOSE};
pub use saved::SavedFollower;
pub use timing::{REST, Urgency};

/// A protocol whose stock clients can be asked to reconnect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StreamProtocol {
    /// As [`Self::Http2`], but TLS offers only `h2`.
    Grpc,
    /// By a GOAWAY, after which the client finishes its calls. The client must begin with HTTP/2, not upgrade to it.
    Http2,
    /// By a close frame with the code 1012, "service restart". Plain HTTP passes, and is not moved.
    WebSocket,
    /// By a DISCONNECT with the reason 0x9C, "use another server", or before version 5 by an orderly close.
    Mqtt,
}

/// The names of `protocol` in TLS's negotiation of protocols, the preferred one first.
pub fn alpn(protocol: StreamProtocol) -> &'static [&'static str] {
    match protocol {
        StreamProtocol::Grpc => &["h2"],
        StreamProtocol::Http2 => &["h2", "http/1.1"],
        StreamProtocol::WebSocket => &["http/1.1"],
        StreamProtocol::Mqtt => &["mqtt"],
    }
}

/// Whether any client of `protocol` can move without loss. One of WebSocket or MQTT leaves its subscriptions behind.
pub fn has_lossless_moves(protocol: StreamProtocol) -> bool {
    matches!(protocol, StreamProtocol::Grpc | StreamProtocol::Http2)
}

impl fmt::Display for StreamProtocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Grpc => "gRPC",
            Self::Http2 => "HTTP/2",
            Self::WebSocket => "WebSocket",
            Self::Mqtt => "MQTT",
        })
    }
}
