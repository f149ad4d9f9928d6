//! What a roster's breakers are told, and what they allow.

use std::time::Instant;

use super::{Roster, is_healthy};
use crate::faults::breaker::{Breaker, BreakerMode, BreakerRules, BreakerState, Outcomes, Permit};
use crate::faults::hang_up::StreamOutcome;
use crate::servers::candidate::Candidate;

impl<K: Ord + Clone> Roster<K> {
    /// Gives each server's breaker its `mode`. One whose mode changes starts afresh.
    pub fn set_modes(&mut self, mode: impl Fn(&K) -> BreakerMode, now: Instant) {
        let changes = self.entries().filter(|(key, server)| mode(key) != server.breaker.mode());
        for key in Vec::from_iter(changes.map(|(key, _)| key.clone())) {
            self.update_breaker(&key, now, |breaker, _| *breaker = Breaker::new(mode(&key), now));
        }
    }

    /// A dial failed. That counts as a refusal, and with the breaker too.
    pub fn failed(&mut self, server: &K, now: Instant) {
        self.refused(server, now);
        self.update_breaker(server, now, |breaker, rules| breaker.dial_failed(rules, now));
    }

    /// Whether sessions should leave `server`.
    pub fn has_tripped(&self, server: &K) -> bool {
        self.get(server).is_some_and(|server| server.breaker.state() == BreakerState::Open)
            && self.breakers_apply()
    }

    /// Asks for a session on `server` that has calls waiting.
    pub fn permit(&mut self, server: &K) -> Permit {
        match self.servers.update(server, |server| server.breaker.permit()) {
            Some(permit) if permit != Permit::All && self.breakers_apply() => permit,
            _ => Permit::All,
        }
    }

    /// Calls on `server` have ended.
    pub fn called(&mut self, server: &K, outcomes: Outcomes, now: Instant) {
        if let Some(took) = outcomes.round_trip {
            self.update(server, |server| server.calls.learn(took, now));
        }
        self.update_breaker(server, now, |breaker, rules| breaker.called(outcomes, rules, now));
    }

    /// `server` has shown what it makes of a stream. Returns whether that has opened its breaker.
    pub fn record_stream(&mut self, server: &K, outcome: StreamOutcome, now: Instant) -> bool {
        self.update(server, |it| {
            it.breaker.has_spoken = outcome != StreamOutcome::HungUp { has_spoken: false }
        });
        let has_spoken = match outcome {
            StreamOutcome::HungUp { has_spoken } => has_spoken,
            StreamOutcome::Greeted => return false,
            StreamOutcome::Served => {
                self.update_breaker(server, now, |breaker, _| breaker.served(now));
                return false;
            }
        };
        let does_better = |Candidate { breaker, estimate, .. }: &Candidate| {
            breaker.receives_well(estimate.settled().connections)
                || breaker.has_spoken && !has_spoken
        };
        let stands_out =
            self.entries().any(|(other, it)| other != server && is_healthy(it) && does_better(it));
        let state = |roster: &Self| roster.get(server).map(|it| it.breaker.state());
        let before = state(self);
        self.update_breaker(server, now, |breaker, rules| breaker.hung_up(stands_out, rules, now));
        // The others may have seemed worse only because a client that every server turns away reached them first.
        // One that hangs up in silence is still worse than one that has spoken.
        if !stands_out && before == Some(BreakerState::Closed) {
            let unhealthy = self
                .entries()
                .filter(|(_, it)| !is_healthy(it) && (it.breaker.has_spoken || !has_spoken));
            for other in Vec::from_iter(unhealthy.map(|(key, _)| key.clone())) {
                self.update_breaker(&other, now, |breaker, rules| {
                    breaker.forgive_hang_ups(rules, now)
                });
            }
        }
        (before, state(self)) == (Some(BreakerState::Closed), Some(BreakerState::Open))
    }

    /// Changes a breaker, and makes news of its verdict.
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
        let is_verdict = before == BreakerState::Closed || after == BreakerState::Closed;
        self.news.get_or_insert_default().extend(is_verdict.then(|| (key.clone(), after)));

        // Servers that failed together have often recovered together. Unless the rest are tried now,
        // every session would flee to this one.
        let is_alone = || !self.entries().any(|(other, server)| other != key && is_healthy(server));
        if after == BreakerState::Closed && is_alone() {
            self.servers.update_all(|server| server.breaker.end_pause(now));
            self.recovered_at = Some(now);
        }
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
                _ = roster.record_stream(&server, StreamOutcome::HungUp { has_spoken: true }, now)
            });
            roster.sessions().filter(|(.., state)| *state == BreakerState::Open).count()
        };
        assert_eq!([0, 1, 2, 0].map(open_after_three_on), [1, 2, 0, 0]);
    }

    #[test]
    fn one_that_hangs_up_in_silence_stands_out_among_those_that_speak_and_hang_up() {
        let mut roster = roster(&[count(0, 1); 2], Instant::now());
        let now = Instant::now();
        let mut opens = |server, has_spoken| {
            roster.record_stream(&server, StreamOutcome::HungUp { has_spoken }, now)
        };
        assert!(![0, 1, 0, 1, 0, 1, 0, 1].into_iter().any(|server| opens(server, true)));
        assert_eq!([opens(0, false), opens(0, false)], [false, true]);
        opens(1, true);
        assert!(roster.has_tripped(&0));
    }
}
