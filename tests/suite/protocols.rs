//! Fleets of stock servers level themselves by asking stock clients to leave, each in its own protocol.

mod grpc;
mod http2;
mod listeners;
mod long_messages;
mod mqtt;
mod websocket;

use std::time::Duration;

/// Longer than the two reviews after which a server sheds, and the second for which a goodbye waits.
const REVIEWS: Duration = Duration::from_secs(4);
