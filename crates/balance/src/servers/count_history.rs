//! How many connections a client has lately had on one plain server, to tell how many of them a count of some age
//! includes.
//!
//! Without it the client takes its own latest streams for other clients'. In the simulation, four listeners with
//! short streams kept a spread of 10 with it, and 14 without.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How far back the history goes. A count that seems older comes from a quiet server, or a clock that has stepped.
const REACH: Duration = Duration::from_secs(1);
/// Changes within this time share an entry, which bounds the history's size.
const GRAIN: Duration = Duration::from_millis(1);

/// The moments of change, oldest first, each with the number of connections held until then.
#[derive(Debug, Default)]
pub(crate) struct CountHistory(VecDeque<(Instant, u32)>);

impl CountHistory {
    /// Records that the number of connections is about to change from `held`.
    pub(crate) fn note(&mut self, held: u32, now: Instant) {
        while self.0.pop_front_if(|(at, _)| now - *at > REACH).is_some() {}
        if self.0.back().is_none_or(|(at, _)| now - *at >= GRAIN) {
            self.0.push_back((now, held));
        }
    }

    /// The number of connections held this long `ago`, or `None` if it has not changed since.
    pub(crate) fn held(&self, ago: Duration, now: Instant) -> Option<u32> {
        let earlier = self.0.partition_point(|(at, _)| now - *at > ago.min(REACH));
        self.0.get(earlier).map(|(_, held)| *held)
    }
}
