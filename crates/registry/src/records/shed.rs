//! An observer's request that connections leave its program.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use zklb_protocols::Urgency;

use crate::records::work::ShedWork;

/// How many of a server's connections should leave. An observer is not on the data path, so it publishes this in its
/// record, and each listener that follows the protocol moves its part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Shed {
    /// Tells this request from the server's earlier ones. A listener carries out each round once.
    pub round: u64,
    /// How many should leave over all listeners. `None` in a drain, which all must leave.
    pub count: Option<u32>,
    /// How many the server had when it asked, not counting those that were leaving already.
    pub of: u32,
    /// The microseconds between two moves, over all listeners.
    pub interval_us: u64,
    /// How much a move may cost its client.
    pub urgency: Urgency,
    /// Set if the connections are to be chosen by their work. `count` is then only a limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub work: Option<ShedWork>,
}

impl Shed {
    /// The time between two moves, over all listeners.
    pub fn interval(&self) -> Duration {
        Duration::from_micros(self.interval_us)
    }
}
