//! Working out until when a session is sure to be alive. There is no I/O here: the time is passed in.
//!
//! The leader expires a session a timeout T after it last heard of it. A reply proves nothing about
//! that: a follower answers reads while it is cut off, and it tells the leader of its clients only
//! when pinged, every half tick. T is at least two ticks, so that is at least every T/4.
//!
//! So a request is *known* to have reached the leader only once the quorum has committed another that was sent T/4
//! after the first was answered. The session then lives for T from the sending of the first, and the lease ends T/10
//! before that. In steady state, that is 0.65 T after the last commit was sent.
//!
//! Each node grants a T within its own limits, and a new leader goes back to the one that the session began
//! with. So T is the least that the session has ever been granted.

use std::collections::VecDeque;
use std::time::Duration;

/// A reading of a monotonic clock.
pub(crate) type Moment = Duration;

#[derive(Debug, Default)]
pub(crate) struct LeaseState {
    pub(crate) session: i64,
    /// Changes with every lapse, so that a lease which has ended never comes back.
    pub(crate) epoch: u64,
    timeout: Duration,
    /// The earliest moment at which ZooKeeper could expire the session.
    expiry: Moment,
    /// For each request not yet known to have reached the leader: when it was sent, and the earliest time at which a
    /// later request can be sent that proves it.
    unproven: VecDeque<(Moment, Moment)>,
}

impl LeaseState {
    /// Records that an attempt to connect, begun at `began`, has opened or resumed `session`. Connecting goes through
    /// the leader itself, so any later commit proves it.
    pub(crate) fn connected(
        &mut self,
        session: i64,
        granted: Duration,
        began: Moment,
        now: Moment,
    ) {
        if session != self.session {
            self.revoke();
            self.session = session;
            self.timeout = granted;
        }
        self.end_epoch_if_lapsed(now);
        self.limit(granted, began);
        self.unproven = [(began, began)].into();
    }

    /// Records that from `now` on, a node may apply the timeout `granted` to the session.
    pub(crate) fn limit(&mut self, granted: Duration, now: Moment) {
        self.end_epoch_if_lapsed(now);
        self.timeout = self.timeout.min(granted);
        self.expiry = self.expiry.min(now + granted);
    }

    /// Records that the quorum has committed a request that was sent at `sent`.
    pub(crate) fn committed(&mut self, sent: Moment, now: Moment) {
        self.end_epoch_if_lapsed(now);
        while let Some((heard, _)) = self.unproven.pop_front_if(|(_, provable)| *provable <= sent) {
            self.expiry = heard + self.timeout;
        }
        self.unproven.push_back((sent, now + self.timeout / 4));
    }

    pub(crate) fn revoke(&mut self) {
        self.expiry = Moment::ZERO;
    }

    fn end_epoch_if_lapsed(&mut self, now: Moment) {
        self.epoch += u64::from(self.time_left(now).is_zero());
    }

    /// The pause between renewals. Two pauses add up to just over the T/4 that proves a request.
    pub(crate) fn renewal_pause(&self) -> Duration {
        self.timeout / 8 + Duration::from_millis(1)
    }

    /// The time until the earliest moment at which ZooKeeper could expire the session.
    pub(crate) fn until_expiry(&self, now: Moment) -> Duration {
        self.expiry.saturating_sub(now)
    }

    pub(crate) fn time_left(&self, now: Moment) -> Duration {
        self.until_expiry(now).saturating_sub(self.timeout / 10)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    /// With T = 8 s, after renewals at these milliseconds that were each answered at once.
    fn renewed_at(times: &[u64]) -> LeaseState {
        let mut state = LeaseState::default();
        state.connected(1, ms(8000), ms(0), ms(0));
        times.iter().for_each(|time| state.committed(ms(*time), ms(*time)));
        state
    }

    #[test]
    fn there_is_no_lease_before_the_first_commit() {
        assert_eq!(renewed_at(&[]).time_left(ms(1)), ms(0));
        assert_eq!(renewed_at(&[10]).time_left(ms(10)), ms(7190));
    }

    #[test]
    fn in_steady_state_it_ends_within_two_thirds_of_the_timeout() {
        assert_eq!(renewed_at(&[0, 1000, 2000, 3000]).time_left(ms(3000)), ms(5200));
    }

    #[test]
    fn the_first_commit_after_a_pause_proves_only_what_came_before_the_pause() {
        let state = renewed_at(&[0, 1000, 2000, 3000, 8000]);
        assert_eq!(state.until_expiry(ms(8000)), ms(3000));
    }

    #[test]
    fn a_shorter_timeout_counts_from_the_reconnect_and_a_longer_one_not_at_all() {
        for (granted, at_once, after_a_commit) in [(2000, 2000, 2000), (24_000, 5000, 8000)] {
            let mut state = renewed_at(&[0, 1000, 2000, 3000]);
            let epoch = state.epoch;
            state.connected(1, ms(granted), ms(4000), ms(4000));
            assert_eq!(state.until_expiry(ms(4000)), ms(at_once));
            state.committed(ms(4000), ms(4000));
            assert_eq!((state.until_expiry(ms(4000)), state.epoch), (ms(after_a_commit), epoch));
        }
    }

    #[test]
    fn a_blip_within_the_lease_keeps_the_epoch_and_a_longer_one_changes_it() {
        let steady = renewed_at(&[0, 1000, 2000, 3000]).epoch;
        assert_eq!(renewed_at(&[0, 1000, 2000, 3000, 8100, 9100, 10_100, 11_100]).epoch, steady);
        assert_ne!(renewed_at(&[0, 1000, 2000, 3000, 8200]).epoch, steady);
    }
}
