//! Moving a stock client's connection to another server, in its own protocol and at the moment that loses least.
//!
//! A [`Follower`] is a state machine with no I/O, to which the time is passed in. Every byte of a connection goes
//! through [`Follower::pass`], in both directions. The follower decides what is sent on, what is dropped and what is
//! inserted, so a caller cannot send a byte that it has not seen. The listener, the forwarder and the `Acceptor` all
//! drive it in the same way, through a [`Driver`]:
//!
//! 1. [`Follower::readiness`] tells what a move would cost at present, so that the cheapest connections are chosen.
//! 2. [`Follower::set_request`] asks for a move, and says how much it may cost.
//! 3. The follower ends the move in one of two ways. It inserts the protocol's goodbye, after which the client
//!    reconnects. Or it [has the caller switch servers](Follower::is_switch_due), of which the client notices nothing.
//!
//! A database's client cannot be asked to reconnect. With the feature `databases`, the module `database` makes its
//! session again on another server instead. A relay sees either kind of state machine as a [`Machine`].

mod activity;
mod cursor;
#[cfg(feature = "databases")]
pub mod database;
mod dialect;
mod driver;
mod follower;
mod http2;
mod machine;
mod mqtt;
mod peer;
mod readiness;
mod replication;
mod saved;
mod timing;
mod websocket;
mod work;

use std::fmt;

pub use activity::Activity;
pub use dialect::{Insertion, Phase};
pub use driver::{Driver, ForeignWarning};
pub use follower::{Follower, LINGERING_CLOSE};
pub use machine::{Machine, Sink};
pub use peer::{Peer, PerPeer};
pub use readiness::Readiness;
pub use replication::{History, Position, Progress, Role};
pub use saved::SavedFollower;
pub use timing::Urgency;
pub use work::{Meter, Rates, Requests, WorkUnit};

/// A protocol whose stock clients can be moved to another server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StreamProtocol {
    /// As [`Self::Http2`], but TLS offers only `h2`.
    Grpc,
    /// By a GOAWAY, after which the client finishes its calls. The client must begin with HTTP/2, not upgrade to it.
    Http2,
    /// By a close frame with the code 1012, "service restart". Plain HTTP passes, and is not moved until it upgrades.
    WebSocket,
    /// By a DISCONNECT with the reason 0x9C, "use another server", or before version 5 by an orderly close.
    Mqtt,
    /// By making the session again on another server. It is only for a listener and an observer.
    Postgres,
    /// As [`Self::Postgres`].
    Redis,
}

/// The names of `protocol` in TLS's negotiation of protocols, the preferred one first.
pub fn alpn(protocol: StreamProtocol) -> &'static [&'static str] {
    match protocol {
        StreamProtocol::Grpc => &["h2"],
        StreamProtocol::Http2 => &["h2", "http/1.1"],
        StreamProtocol::WebSocket => &["http/1.1"],
        StreamProtocol::Mqtt => &["mqtt"],
        StreamProtocol::Postgres => &["postgresql"],
        StreamProtocol::Redis => &[],
    }
}

/// Whether any client of `protocol` can move without loss. One of WebSocket or MQTT leaves its subscriptions behind.
pub fn has_lossless_moves(protocol: StreamProtocol) -> bool {
    matches!(protocol, StreamProtocol::Grpc | StreamProtocol::Http2) || is_database(protocol)
}

/// Whether the servers of `protocol` have roles, and its sessions move without their clients' help.
pub fn is_database(protocol: StreamProtocol) -> bool {
    matches!(protocol, StreamProtocol::Postgres | StreamProtocol::Redis)
}

impl fmt::Display for StreamProtocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Grpc => "gRPC",
            Self::Http2 => "HTTP/2",
            Self::WebSocket => "WebSocket",
            Self::Mqtt => "MQTT",
            Self::Postgres => "PostgreSQL",
            Self::Redis => "Redis",
        })
    }
}
