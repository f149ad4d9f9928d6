//! A server's count, and the one definition of load.

use std::num::NonZeroU32;

/// How many connections a server had at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    /// Sessions and seats.
    pub connections: u32,
    /// The server's capacity relative to its peers.
    pub weight: NonZeroU32,
    /// Grows with every change of `connections`, so it tells which of two counts is later.
    pub revision: u64,
}

impl Default for Count {
    fn default() -> Self {
        Self { connections: 0, weight: NonZeroU32::MIN, revision: 0 }
    }
}

impl Count {
    /// Connections per weight. Division rounds correctly, so equal ratios give equal loads.
    pub fn load(self) -> f64 {
        f64::from(self.connections) / f64::from(self.weight.get())
    }

    /// The load just before the last connection was counted in: that connection's seat.
    pub fn seat(self) -> f64 {
        Self { connections: self.connections.saturating_sub(1), ..self }.load()
    }
}
