//! Until when a session is sure to be alive. Pure: the time is passed in.
//!
//! The leader expires a session a timeout T after it last heard of it. A reply proves nothing about
//! that: a follower answers reads while it is cut off, and it tells the leader of its clients only
//! when pinged, every half tick. T is at least two ticks, so that is at least every T/4.
//!
//! So a request is *known* to have reached the leader's clock only once the quorum has committed
//! another that was sent T/4 after the first was answered. The session then lives for T from the
//! sending of the first, and the lease ends a tenth of T before that.

use std::collections::VecDeque;
use std::time::Duration;

/// A reading of a monotonic clock.
pub(crate) type Moment = Duration;

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub(crate) session: i64,
    /// Changes with every lapse, so that a lease which has ended never comes back.
    pub(crate) epoch: u64,
    timeout: Duration,
    /// The leader has heard of the session at or after this.
    heard: Option<Moment>,
    /// When each unproven request was sent, and from when a commit would prove it.
    unproven: VecDeque<(Moment, Moment)>,
}

impl Ledger {
    /// Connecting goes through the leader itself, so any commit proves it.
    pub(crate) fn connected(&mut self, session: i64, timeout: Duration, began: Moment) {
        let unproven = [(began, began)].into();
        *self = Self { session, epoch: self.epoch, timeout, heard: None, unproven };
    }

    /// The quorum has committed a request that was sent at `sent`.
    pub(crate) fn committed(&mut self, sent: Moment, now: Moment) {
        if self.time_left(now).is_zero() {
            self.epoch += 1;
        }
        while let Some((heard, _)) = self.unproven.pop_front_if(|(_, provable)| *provable <= sent) {
            self.heard = Some(heard);
        }
        self.unproven.push_back((sent, now + self.timeout / 4));
    }

    pub(crate) fn revoke(&mut self) {
        self.heard = None;
    }

    /// Two of these make the T/4 that proves a request.
    pub(crate) fn renewal_pause(&self) -> Duration {
        self.timeout / 8 + Duration::from_millis(1)
    }

    /// Until the earliest moment at which ZooKeeper could expire the session.
    pub(crate) fn until_expiry(&self, now: Moment) -> Duration {
        self.heard.map_or(Duration::ZERO, |heard| (heard + self.timeout).saturating_sub(now))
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
    fn renewed_at(times: &[u64]) -> Ledger {
        let mut ledger = Ledger::default();
        ledger.connected(1, ms(8000), ms(0));
        times.iter().for_each(|time| ledger.committed(ms(*time), ms(*time)));
        ledger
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
        let ledger = renewed_at(&[0, 1000, 2000, 3000, 8000]);
        assert_eq!(ledger.until_expiry(ms(8000)), ms(3000));
    }

    #[test]
    fn a_blip_within_the_lease_keeps_the_epoch_and_a_longer_one_changes_it() {
        let steady = renewed_at(&[0, 1000, 2000, 3000]).epoch;
        assert_eq!(renewed_at(&[0, 1000, 2000, 3000, 8100, 9100, 10_100, 11_100]).epoch, steady);
        assert_ne!(renewed_at(&[0, 1000, 2000, 3000, 8200]).epoch, steady);
    }
}
