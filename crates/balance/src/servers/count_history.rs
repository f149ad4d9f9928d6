//! How many connections a client has lately had on one server, to tell which of them are in a count.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A count that claims to be older says more about a clock, or about a quiet server.
const REACH: Duration = Duration::from_secs(1);
const GRAIN: Duration = Duration::from_millis(1);

/// The moments of change, oldest first, each with the number held until then.
#[derive(Debug, Default)]
pub(crate) struct CountHistory(VecDeque<(Instant, u32)>);

impl CountHistory {
    /// The number is about to change from `held`.
    pub(crate) fn note(&mut self, held: u32, now: Instant) {
        while self.0.pop_front_if(|(at, _)| now - *at > REACH).is_some() {}
        if self.0.back().is_none_or(|(at, _)| now - *at >= GRAIN) {
            self.0.push_back((now, held));
        }
    }

    /// The number held this long `ago`, unless it has not changed since.
    pub(crate) fn held(&self, ago: Duration, now: Instant) -> Option<u32> {
        let earlier = self.0.partition_point(|(at, _)| now - *at > ago.min(REACH));
        self.0.get(earlier).map(|(_, held)| *held)
    }
}
