//! The roster's side of the circuit breakers: the outcomes that they are fed, and the rules that span servers.
//!
//! Hang-ups open a breaker only while another server does better: it keeps or answers its streams, or at least
//! writes something where this one writes nothing. So a protocol in which every server writes and hangs up is left
//! alone. A client that every server turns away, such as a scanner, can open one breaker after another, and they all
//! close again when it reaches the last server.

use std::time::Instant;

use super::{Roster, is_healthy};
use crate::faults::breaker::{Breaker, BreakerMode, BreakerRules, BreakerState, Outcomes, Permit};
use crate::faults::hang_up::StreamOutcome;
use crate::servers::candidate::Candidate;

impl<K: Ord + Clone> Roster<K> {
    /// Gives each server's breaker its `mode`. A breaker whose mode changes is reset.
    pub fn set_modes(&mut self, mode: impl Fn(&K) -> BreakerMode, now: Instant) {
        let changes = self.entries().filter(|(key, server)| mode(key) != server.breaker.mode());
        for key in Vec::from_iter(changes.map(|(key, _)| key.clone())) {
            self.update_breaker(&key, now, |breaker, _| *breaker = Breaker::new(mode(&key), now));
        }
    }

    /// Records a failed dial. It counts as a [refusal](Self::refused), and also towards the breaker.
    pub fn failed(&mut self, server: &K, now: Instant) {
        self.refused(server, now);
        self.update_breaker(server, now, |breaker, rules| breaker.dial_failed(rules, now));
    }

    /// Whether the breaker of `server` is open and applies, so that sessions should leave it.
    pub fn has_tripped(&self, server: &K) -> bool {
        self.get(server).is_some_and(|server| server.breaker.state() == BreakerState::Open)
            && self.breakers_apply()
    }

    /// Which of its waiting calls a session on `server` may send. This uses up a trial, if one is due.
    pub fn permit(&mut self, server: &K) -> Permit {
        match self.servers.update(server, |server| server.breaker.permit()) {
            Some(permit) if permit != Permit::All && self.breakers_apply() => permit,
            _ => Permit::All,
        }
    }

    /// Records the outcomes of calls on `server`.
    pub fn called(&mut self, server: &K, outcomes: Outcomes, now: Instant) {
        if let Some(took) = outcomes.round_trip {
            self.update(server, |server| server.calls.learn(took, now));
        }
        self.update_breaker(server, now, |breaker, rules| breaker.called(outcomes, rules, now));
    }

    /// Whether `server` has yet to serve a stream, or has hung up on one since it last did.
    pub fn may_hang_up(&self, server: &K) -> bool {
        self.get(server).is_some_and(|server| !server.breaker.is_proven())
    }

    /// Records how `server` has treated a stream. Returns whether that has opened its breaker.
    pub fn record_stream(&mut self, server: &K, outcome: StreamOutcome, now: Instant) -> bool {
        self.update(server, |it| {
            it.breaker.has_written = outcome != StreamOutcome::HungUp { has_written: false }
        });
        let has_written = match outcome {
            StreamOutcome::HungUp { has_written } => has_written,
            StreamOutcome::Greeted => return false,
            StreamOutcome::Served => {
                self.update_breaker(server, now, |breaker, _| breaker.served(now));
                return false;
            }
        };
        let does_better = |Candidate { breaker, estimate, .. }: &Candidate| {
            breaker.serves_streams(estimate.settled().connections)
                || breaker.has_written && !has_written
        };
        let is_outlier =
            self.entries().any(|(other, it)| other != server && is_healthy(it) && does_better(it));
        let state = |roster: &Self| roster.get(server).map(|it| it.breaker.state());
        let before = state(self);
        self.update_breaker(server, now, |breaker, rules| breaker.hung_up(is_outlier, rules, now));
        // This server is no outlier, so the others may have been ejected only because a client that every server
        // turns away reached them first. One that hangs up in silence is still worse than one that writes, and stays
        // ejected.
        if !is_outlier && before == Some(BreakerState::Closed) {
            let unhealthy = self
                .entries()
                .filter(|(_, it)| !is_healthy(it) && (it.breaker.has_written || !has_written));
            for other in Vec::from_iter(unhealthy.map(|(key, _)| key.clone())) {
                self.update_breaker(&other, now, |breaker, rules| {
                    breaker.close_after_hang_ups(rules, now)
                });
            }
        }
        (before, state(self)) == (Some(BreakerState::Closed), Some(BreakerState::Open))
    }

    /// Applies `change` to a server's breaker, and reports any change of its state through [`Self::take_changes`].
    pub(super) fn update_breaker(
        &mut self,
        key: &K,
        now: Instant,
        change: impl FnOnce(&mut Breaker, &BreakerRules),
    ) {
        let states = self.servers.update(key, |Candidate { breaker, .. }| {
            let before = breaker.state();
            change(breaker, &self.rules.breaker);
            (before, breaker.state())
        });
        let Some((before, after)) = states.filter(|(before, after)| before != after) else {
            return;
        };
        let opened_or_closed = before == BreakerState::Closed || after == BreakerState::Closed;
        self.changes.get_or_insert_default().extend(opened_or_closed.then(|| (key.clone(), after)));

        // Servers that failed together have often recovered together. Unless the rest are tried now, every session
        // would move to this one.
        let is_alone = || !self.entries().any(|(other, server)| other != key && is_healthy(server));
        if after == BreakerState::Closed && is_alone() {
            self.servers.update_all(|server| server.breaker.end_pause(now));
        }
        self.take_census(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{count, roster};

    #[test]
    fn servers_that_hang_up_are_ejected_until_it_turns_out_that_all_do() {
        let mut roster = roster(&[count(5, 1); 3], Instant::now());
        let now = Instant::now();
        let open_after_three_on = |server| {
            (0..3).for_each(|_| {
                _ = roster.record_stream(&server, StreamOutcome::HungUp { has_written: true }, now)
            });
            roster.sessions().filter(|(.., state)| *state == BreakerState::Open).count()
        };
        assert_eq!([0, 1, 2, 0].map(open_after_three_on), [1, 2, 0, 0]);
    }

    #[test]
    fn a_server_may_hang_up_until_it_has_served_and_again_once_it_has_hung_up() {
        let mut roster = roster(&[count(5, 1); 2], Instant::now());
        assert!(roster.may_hang_up(&0));
        roster.record_stream(&0, StreamOutcome::Served, Instant::now());
        assert!(!roster.may_hang_up(&0));
        roster.record_stream(&0, StreamOutcome::HungUp { has_written: true }, Instant::now());
        assert!(roster.may_hang_up(&0));
    }

    #[test]
    fn one_that_hangs_up_in_silence_is_an_outlier_among_those_that_speak_and_hang_up() {
        let mut roster = roster(&[count(0, 1); 2], Instant::now());
        let now = Instant::now();
        let mut opens = |server, has_written| {
            roster.record_stream(&server, StreamOutcome::HungUp { has_written }, now)
        };
        assert!(![0, 1, 0, 1, 0, 1, 0, 1].into_iter().any(|server| opens(server, true)));
        assert_eq!([opens(0, false), opens(0, false)], [false, true]);
        opens(1, true);
        assert!(roster.has_tripped(&0));
    }
}
