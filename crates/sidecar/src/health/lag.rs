//! Measuring a replica's lag as the age of the oldest position of its primary that it has not reached.
//!
//! That needs no clock but this machine's, and works alike for any database. An idle primary's replica has no lag,
//! however old its last write is.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use zklb_protocols::{Position, Role};

/// Once this many positions have not been reached, every other one is dropped.
const MOST_SAMPLES: usize = 512;

#[derive(Default)]
pub(super) struct LagMeter {
    /// The primary's positions that the replica has not been seen to reach, each with when it was first read.
    unreached: VecDeque<(Position, Instant)>,
    /// When a primary was last seen. With none, no more is written, and the lag does not grow.
    seen_at: Option<Instant>,
}

impl LagMeter {
    pub(super) fn note_primary(&mut self, primary: Option<&Position>, now: Instant) {
        let Some(primary) = primary else { return };
        self.seen_at = Some(now);
        match self.unreached.back() {
            Some((last, _)) if last == primary => return,
            // Writes that a new primary lacks are never replayed.
            Some((last, _)) if last.history != primary.history => self.unreached.clear(),
            _ => {}
        }
        if self.unreached.len() >= MOST_SAMPLES {
            self.unreached = self.unreached.drain(..).step_by(2).collect();
        }
        self.unreached.push_back((primary.clone(), now));
    }

    /// Returns the lag of a server at `own`, if that is known, and whether it is too far behind to be read from.
    ///
    /// `was_lagging` is `None` for a replica that has only just come up. It may be hours behind, and so counts as
    /// lagging until it has reached some position. One that lags must get within half of `max_lag` to return.
    pub(super) fn judge(
        &mut self,
        own: &Position,
        was_lagging: Option<bool>,
        max_lag: Duration,
    ) -> (Option<Duration>, bool) {
        let (Role::Replica, Some(seen_at)) = (own.role, self.seen_at) else {
            return (None, own.role == Role::Replica && was_lagging == Some(true));
        };
        let is_reached =
            |(sample, _): &&(Position, _)| own.is_related_to(sample) && own.offset >= sample.offset;
        let reached = self.unreached.iter().take_while(is_reached).count();
        self.unreached.drain(..reached);
        let Some((oldest, read_at)) = self.unreached.front() else {
            return (Some(Duration::ZERO), false);
        };
        if !own.is_related_to(oldest) {
            return (None, true);
        }
        let lag = seen_at - *read_at;
        let is_lagging = match was_lagging {
            Some(false) => lag > max_lag,
            _ => reached == 0 || lag > max_lag / 2,
        };
        (Some(lag), is_lagging)
    }
}

#[cfg(test)]
mod tests {
    use zklb_protocols::History;

    use super::*;

    /// The replica's lag in seconds after each second, or `None` while it counts as lagging. Its limit is 2 s.
    fn lags(offsets: &[(Option<u64>, u64)]) -> Vec<Option<u64>> {
        let at = |role, offset| {
            let history = History::Postgres { system: "7".into(), timeline: 1 };
            Position { role, history, offset, branched_at: None }
        };
        let began = Instant::now();
        let mut meter = LagMeter::default();
        let mut was_lagging = None;
        let step = |(&(primary, own), second): (&(Option<u64>, u64), u64)| {
            let primary = primary.map(|offset| at(Role::Primary, offset));
            meter.note_primary(primary.as_ref(), began + Duration::from_secs(second));
            let (lag, is_lagging) =
                meter.judge(&at(Role::Replica, own), was_lagging, Duration::from_secs(2));
            was_lagging = Some(is_lagging);
            lag.filter(|_| !is_lagging).map(|lag| lag.as_secs())
        };
        offsets.iter().zip(0..).map(step).collect()
    }

    #[test]
    fn a_replica_that_stops_replaying_lags_past_its_limit_and_returns_once_it_has_caught_up() {
        let offsets = [(1, 1), (2, 1), (3, 1), (4, 1), (5, 1), (6, 2), (7, 6)];
        let expected = [Some(0), Some(0), Some(1), Some(2), None, None, Some(0)];
        assert_eq!(lags(&offsets.map(|(primary, own)| (Some(primary), own))), expected);
    }

    #[test]
    fn a_replica_that_has_just_come_up_is_not_read_from_before_it_has_reached_the_primary() {
        assert_eq!(lags(&[(Some(9), 1), (Some(9), 5), (Some(9), 9)]), [None, None, Some(0)]);
    }

    #[test]
    fn the_lag_does_not_grow_while_there_is_no_primary() {
        let offsets = [(Some(1), 1), (Some(2), 1), (None, 1), (None, 1), (None, 1), (None, 1)];
        assert_eq!(lags(&offsets), [Some(0); 6]);
    }
}
