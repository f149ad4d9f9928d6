//! How far a server is in taking the place of another, or in giving up its own.

use std::time::Duration;

/// The stages come in this order, except that a pause can end in serving again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// It reads ZooKeeper and checks its program, but neither accepts nor registers.
    Preparing,
    /// The only stage of a server that no agent runs.
    Serving,
    /// It is offering its streams to a successor, and accepts and moves none meanwhile.
    Paused,
    /// The successor has its port. It leaves its record as it is, and serves the streams that it still has.
    Retired,
    /// The successor has its record too.
    Replaced,
}

/// What a server passes on, so that its successor is the same server to everyone else.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The name of its record, which drain orders go by.
    pub id: String,
    /// For how long it has served, which a slow start goes by.
    pub age: Duration,
    /// Whether its program passes the checks.
    pub is_up: bool,
    /// Its estimate of the connections that a balancer with an agent-check does not see.
    pub unseen: u32,
}
