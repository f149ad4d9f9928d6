//! A server's count, and the one definition of load.

use std::num::NonZeroU32;

/// How many connections a server had at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    /// Its open sessions and streams, and the seats that it has granted.
    pub connections: u32,
    /// The server's capacity relative to its peers.
    pub weight: NonZeroU32,
    /// The percentage of its weight that counts, from 1 to 100. It is lower during a slow start.
    pub ramp: u8,
    /// Grows whenever another field changes, so it tells which of two counts is later.
    pub revision: u64,
}

impl Default for Count {
    fn default() -> Self {
        Self { connections: 0, weight: NonZeroU32::MIN, ramp: 100, revision: 0 }
    }
}

impl Count {
    /// The weight, scaled down during a slow start.
    pub fn capacity(self) -> f64 {
        self.hundredths() / 100.0
    }

    /// Connections per capacity. It is computed in one division of whole numbers, so equal ratios give equal loads.
    pub fn load(self) -> f64 {
        f64::from(self.connections) * 100.0 / self.hundredths()
    }

    /// The load just before the last connection was counted in. Clients compare seats by it.
    pub fn seat(self) -> f64 {
        Self { connections: self.connections.saturating_sub(1), ..self }.load()
    }

    /// The load that one connection adds.
    pub(crate) fn step(self) -> f64 {
        self.capacity().recip()
    }

    fn hundredths(self) -> f64 {
        f64::from(self.weight.get()) * f64::from(self.ramp.clamp(1, 100))
    }
}
