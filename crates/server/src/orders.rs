//! All that can be asked of a server while it runs.

use std::num::NonZeroU32;
use std::time::Duration;

use zklb_registry::{DrainOrder, Settings};

/// A server that is stopping offers at least this many moves a second.
const STOPPING_RATE: f64 = 1000.0;

/// The builder's settings that a live one can overrule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tuning {
    pub(crate) weight: NonZeroU32,
    pub(crate) max_connections: Option<NonZeroU32>,
    pub(crate) max_requests: Option<NonZeroU32>,
    pub(crate) rebalance: bool,
    pub(crate) rebalance_rate: f64,
    pub(crate) rebalance_tolerance: f64,
    pub(crate) drain_timeout: Duration,
    pub(crate) hello_timeout: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            weight: NonZeroU32::MIN,
            max_connections: None,
            max_requests: None,
            rebalance: true,
            rebalance_rate: 100.0,
            rebalance_tolerance: 0.01,
            drain_timeout: Duration::from_secs(10),
            hello_timeout: Duration::from_secs(5),
        }
    }
}

impl Tuning {
    pub(crate) fn overruled_by(self, live: &Settings) -> Self {
        Self {
            weight: live.weight.unwrap_or(self.weight),
            max_connections: live.max_connections.or(self.max_connections),
            max_requests: live.max_requests.unwrap_or(self.max_requests),
            rebalance: live.rebalance.unwrap_or(self.rebalance),
            rebalance_rate: live.rebalance_rate.unwrap_or(self.rebalance_rate),
            rebalance_tolerance: live.rebalance_tolerance.unwrap_or(self.rebalance_tolerance),
            drain_timeout: live.drain_timeout.unwrap_or(self.drain_timeout),
            hello_timeout: live.hello_timeout.unwrap_or(self.hello_timeout),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Orders {
    pub(crate) tuning: Tuning,
    pub(crate) drain: Option<DrainOrder>,
    pub(crate) stop: bool,
}

impl Orders {
    pub(crate) fn is_draining(&self) -> bool {
        self.stop || self.drain.is_some()
    }

    /// The most offers a second of a server that has `sessions`. One that is stopping has made them
    /// all within a quarter of its drain timeout.
    pub(crate) fn rate(&self, sessions: u32) -> f64 {
        let ordered = self.drain.and_then(|order| order.rate).unwrap_or(self.tuning.rebalance_rate);
        let in_time = 4.0 * f64::from(sessions) / self.tuning.drain_timeout.as_secs_f64();
        if self.stop { ordered.max(in_time).max(STOPPING_RATE) } else { ordered }
    }
}
