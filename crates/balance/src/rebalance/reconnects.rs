//! What a review must allow for where clients are not moved, but hang up and dial again by themselves.
//!
//! Such a client is in nobody's count for seconds, so the level seems lower than it is. And nobody checks where it
//! lands: behind a balancer that ignores load only some land where they are wanted, and behind a sticky one none.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How long a client may take to come back.
const BACK_WITHIN: Duration = Duration::from_secs(10);
/// A fleet that grows by more than this fraction between two reviews is still filling. Its records lag, and its
/// newcomers may yet level it.
const FILLING: f64 = 0.02;
/// So many clients that come back to the server which they have left are enough to judge by.
pub(super) const EVIDENCE: u32 = 12;

#[derive(Debug, Default)]
pub(super) struct Reconnects {
    /// The fleet's connections at each recent review.
    totals: VecDeque<(Instant, f64)>,
    /// Those who have left this server and are not known to be back, and when the last of them left.
    away: Option<(u32, Instant)>,
    /// How many have come back here since they were last counted as evidence.
    returned: u32,
}

/// How a fleet's total compares with the recent ones.
pub(super) enum Trend {
    Filling,
    /// So many clients may be on their way back.
    Missing(f64),
}

impl Reconnects {
    pub(super) fn trend(&mut self, total: f64, now: Instant) -> Trend {
        while self.totals.pop_front_if(|(at, _)| now > *at + BACK_WITHIN).is_some() {}
        let peak = self.totals.iter().map(|(_, total)| *total).reduce(f64::max).unwrap_or(total);
        self.totals.push_back((now, total));
        if total > peak * (1.0 + FILLING) + 1.0 {
            Trend::Filling
        } else {
            Trend::Missing((peak - total).max(0.0))
        }
    }

    /// Since the last review so many have `left` when asked, and this server's count has changed by `change`.
    /// Returns how many have come back to it, once those are enough to judge by.
    pub(super) fn count_returns(&mut self, left: u32, change: i64, now: Instant) -> Option<u32> {
        if left > 0 {
            self.away = Some((self.away.map_or(0, |(away, _)| away).saturating_add(left), now));
        }
        self.away.take_if(|(_, at)| now > *at + BACK_WITHIN);
        let (away, _) = self.away.as_mut()?;
        let returned = (change + i64::from(left)).clamp(0, (*away).into()) as u32;
        *away = *away - returned;
        self.returned = self.returned + returned;
        (self.returned >= EVIDENCE).then(|| std::mem::take(&mut self.returned))
    }
}

/// Whether clients cannot be got to a peer that has `gained` so many while so many have `returned` here. At random
/// the two would be alike.
pub(super) fn is_out_of_reach(gained: i64, returned: u32) -> bool {
    gained * 4 < returned.into()
}

#[cfg(test)]
mod tests;
