//! When a session moves of its own accord: away from a tripped server, and back to where it belongs.

use std::sync::Arc;

use crate::faults::breaker::BreakerState;
use crate::placement::pick::{Goal, Pick};
use crate::placement::policy::{Policy, mean_load, rendezvous};
use crate::placement::roster::Roster;
use crate::rebalance::offer::Offer;
use crate::servers::candidate::Candidate;
use crate::servers::table::Entry;

/// How often a session that a breaker has displaced finds its old server at its share before it settles where
/// it is. That share may be made up of other displaced sessions, which are about to leave.
const RETURN_TRIES: u8 = 10;

/// What a session that has a server should do.
#[derive(Debug)]
pub enum MoveDecision<K> {
    /// Nothing, until the roster has [news](Roster::take_changes).
    Stay,
    /// Ask again now and then: it belongs on a server that cannot have it yet.
    Wait,
    /// Move, once its replies have come.
    Return(Pick<K>),
    /// Move, because the breaker of its server is open.
    Evacuate(Pick<K>),
    /// It should flee, but no other server has room. Ask again now and then.
    Blocked,
}

/// What decides where one session belongs.
#[derive(Debug)]
pub struct Affinity<K> {
    key: Arc<[u8]>,
    /// The server that a breaker drove it from, and what is left of [`RETURN_TRIES`].
    displaced_from: Option<(K, u8)>,
}

impl<K: Ord + Clone> Affinity<K> {
    /// The affinity of a new session with this key.
    pub fn new(key: Arc<[u8]>) -> Self {
        Self { key, displaced_from: None }
    }

    /// The session's key.
    pub fn key(&self) -> &Arc<[u8]> {
        &self.key
    }

    /// A search for this session.
    pub fn pick(&self) -> Pick<K> {
        Pick::new(self.key.clone())
    }

    /// What the session should do, now that it is on `server`.
    pub fn decide(&mut self, roster: &Roster<K>, server: &K) -> MoveDecision<K> {
        let Some(own) = roster.get(server) else { return MoveDecision::Stay };
        let breakers_apply = roster.breakers_apply();
        let is_eligible = |it: &Candidate| it.tier(breakers_apply).is_eligible();
        if roster.has_tripped(server) {
            self.displaced_from.get_or_insert_with(|| (server.clone(), RETURN_TRIES));
            return match roster.entries().any(|(_, it)| is_eligible(it)) {
                true => {
                    MoveDecision::Evacuate(self.pick().leaving(server.clone(), Offer::ANYWHERE))
                }
                false => MoveDecision::Blocked,
            };
        }
        if own.breaker.state() != BreakerState::Closed {
            return MoveDecision::Wait;
        }
        if let Some(goal) = self.better(roster, (server, own), is_eligible) {
            return MoveDecision::Return(self.pick().toward(goal));
        }
        if let Some(advice) = self.return_after_trip(roster, own, is_eligible) {
            return advice;
        }
        self.displaced_from = None;
        self.better(roster, (server, own), Candidate::is_listed)
            .map_or(MoveDecision::Stay, |_| MoveDecision::Wait)
    }

    /// Where among the `open` servers the zone or the key would rather have the session.
    fn better(
        &self,
        roster: &Roster<K>,
        (server, own): Entry<'_, K>,
        open: impl Fn(&Candidate) -> bool,
    ) -> Option<Goal<K>> {
        let open = || roster.entries().filter(|(_, it)| open(it));
        if own.is_remote && open().any(|(_, it)| !it.is_remote) {
            return Some(Goal::Zone);
        }
        // A list that lacks a server which is serving us is not one to act on.
        if !roster.rules().keys_agree() || !own.is_listed() {
            return None;
        }
        let rivals = open().filter(|(_, it)| it.is_remote == own.is_remote);
        let (winner, _) = rendezvous(rivals.chain([(server, own)]), &self.key)?;
        (winner != server).then(|| Goal::Server(winner.clone(), f64::INFINITY))
    }

    /// One displaced session goes back as the trial, and the rest once that has passed. Where the policy minds load,
    /// they fill their old server only up to its share.
    fn return_after_trip(
        &mut self,
        roster: &Roster<K>,
        own: &Candidate,
        is_eligible: impl Fn(&Candidate) -> bool,
    ) -> Option<MoveDecision<K>> {
        let rules = roster.rules();
        let (server, tries) = self.displaced_from.as_mut()?;
        let home =
            roster.get(server).filter(|home| home.is_listed() && !std::ptr::eq(*home, own))?;
        if rules.keys_agree() || home.is_remote && !own.is_remote {
            return None;
        }
        if !is_eligible(home) {
            return Some(MoveDecision::Wait);
        }
        let share = || {
            let peers =
                roster.entries().filter(|(_, it)| it.is_listed() && it.is_remote == home.is_remote);
            mean_load(&Vec::from_iter(peers))
        };
        let ceiling = match rules.policy {
            _ if home.breaker.state() != BreakerState::Closed => f64::INFINITY,
            Policy::LeastConnections => share().next_down(),
            Policy::Hash => (share() * rules.hash_bound.unwrap_or(1.0)).next_down(),
            _ => f64::INFINITY,
        };
        if home.load() > ceiling {
            *tries = tries.checked_sub(1)?;
            return Some(MoveDecision::Wait);
        }
        Some(MoveDecision::Return(
            Pick::new(self.key.clone()).toward(Goal::Server(server.clone(), ceiling)),
        ))
    }
}

#[cfg(test)]
mod tests;
