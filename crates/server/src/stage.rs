//! The stages in which one server takes the place of another.

use std::time::Duration;

/// How far a server has come in replacing its predecessor, or in being replaced by its successor.
///
/// The stages come in this order, except that a paused server serves again if the hand-over fails. A server that is not
/// [staged](crate::Builder::staged) begins in `Serving`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The server reads its settings from ZooKeeper, but neither accepts connections nor registers.
    Preparing,
    /// The server accepts connections, writes its record and rebalances.
    Serving,
    /// The server's streams are being offered to a successor. It accepts no connection and asks none to leave.
    Paused,
    /// The successor has the port. This server keeps its record without updating it, and serves its remaining streams.
    Retired,
    /// The successor has replaced the record too.
    Replaced,
}

/// What a server passes to its successor, so that clients and operators see the two as one server.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The name of the server's record, by which drain orders address it.
    pub id: String,
    /// How long its program has been in service, so that a slow start does not begin again.
    pub age: Duration,
    /// How often a balancer probes its readiness, if one does.
    pub probe_period: Option<Duration>,
    /// What is left of a [drain delay](crate::Builder::drain_delay) that is under way.
    pub admits_for: Duration,
}
