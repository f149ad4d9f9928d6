//! The extra rules for streams, whose clients are not moved but hang up and dial again by themselves.
//!
//! Such a client is in no server's count for seconds, so the level seems lower than it is. And nobody checks where it
//! lands: behind a balancer that ignores load only some clients land where they are wanted, and behind a sticky one
//! none do.
//!
//! | Rule | Why |
//! |---|---|
//! | The level is that of the fleet's highest total in the last 10 s. | Clients that are on their way back make nobody shed too many. |
//! | A stream that has been asked to leave does not count for 10 s. | Its client may have a second connection already. |
//! | Nothing is shed while the total grows by over 2% between reviews. | New clients may level the fleet by themselves. |
//! | A peer is excluded if it gains under a quarter as many as come back here, once those are 12. It is tried again with 12 at a time, after 15 s, doubling to 15 minutes. | Behind a sticky balancer, or if clients cannot reach the peer, shedding only does harm. |

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How long a client may take to come back.
const BACK_WITHIN: Duration = Duration::from_secs(10);
/// A fleet whose total grows by more than this fraction between two reviews is still filling. Its records lag, and new
/// clients may yet level it.
const FILLING_GROWTH: f64 = 0.02;
/// How many clients must have come back to the server that they left, before a peer is judged unreachable.
pub(super) const MIN_RETURNS: u32 = 12;

#[derive(Debug, Default)]
pub(super) struct Reconnects {
    /// The fleet's connections at each recent review.
    totals: VecDeque<(Instant, f64)>,
    /// How many clients have left this server and are not known to be back, and when the last of them left.
    away: Option<(u32, Instant)>,
    /// How many clients have come back here since the peers were last judged.
    returned: u32,
}

/// How a fleet's total compares with the recent ones.
pub(super) enum Trend {
    Filling,
    /// The total is this far below its recent peak, so this many clients may be on their way back.
    Missing(f64),
}

impl Reconnects {
    pub(super) fn trend(&mut self, total: f64, now: Instant) -> Trend {
        while self.totals.pop_front_if(|(at, _)| now > *at + BACK_WITHIN).is_some() {}
        let peak = self.totals.iter().map(|(_, total)| *total).reduce(f64::max).unwrap_or(total);
        self.totals.push_back((now, total));
        if total > peak * (1.0 + FILLING_GROWTH) + 1.0 {
            Trend::Filling
        } else {
            Trend::Missing((peak - total).max(0.0))
        }
    }

    /// Estimates how many of the clients that left have come back. Since the last review, `left` clients have left when
    /// asked, and this server's count has changed by `change`. Returns the sum once it is large enough to judge by.
    pub(super) fn count_returns(&mut self, left: u32, change: i64, now: Instant) -> Option<u32> {
        if left > 0 {
            self.away = Some((self.away.map_or(0, |(away, _)| away).saturating_add(left), now));
        }
        self.away.take_if(|(_, at)| now > *at + BACK_WITHIN);
        let (away, _) = self.away.as_mut()?;
        let returned = (change + i64::from(left)).clamp(0, (*away).into()) as u32;
        *away -= returned;
        self.returned += returned;
        (self.returned >= MIN_RETURNS).then(|| std::mem::take(&mut self.returned))
    }
}

/// Whether a peer is out of the clients' reach, given that it has `gained` so many while so many have `returned` here.
/// A balancer that picks at random would make the two about equal.
pub(super) fn is_out_of_reach(gained: i64, returned: u32) -> bool {
    gained * 4 < returned.into()
}

#[cfg(test)]
mod tests;
