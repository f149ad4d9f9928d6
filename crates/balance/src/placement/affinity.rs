//! When a session moves without an offer from its server: away from a server whose breaker is open, and back to the
//! server or zone where it belongs.

use std::sync::Arc;

use crate::faults::breaker::BreakerState;
use crate::placement::pick::{Goal, Pick};
use crate::placement::policy::{Policy, mean_load, rendezvous};
use crate::placement::roster::Roster;
use crate::rebalance::offer::Offer;
use crate::servers::candidate::Candidate;
use crate::servers::table::Entry;

/// How many times a session that a breaker displaced finds its old server at its share before it stops trying to
/// return. One look is not enough: that share may consist of other displaced sessions, which are about to leave.
const RETURN_TRIES: u8 = 10;

/// What a session that has a server should do.
#[derive(Debug)]
pub enum MoveDecision<K> {
    /// Stay, and decide again only when the roster [changes](Roster::take_changes).
    Stay,
    /// Stay, and decide again periodically: the session belongs on a server that cannot take it yet.
    Wait,
    /// Move to where the session belongs, once its replies have come.
    Return(Pick<K>),
    /// Move, because the breaker of the session's server is open.
    Evacuate(Pick<K>),
    /// The breaker is open, but no other server has room. Decide again periodically.
    Blocked,
}

/// What decides where one session belongs.
#[derive(Debug)]
pub struct Affinity<K> {
    key: Arc<[u8]>,
    /// The server that the session left because of its breaker, and what is left of [`RETURN_TRIES`].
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

    /// Begins a pick for this session.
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
        if let Some(decision) = self.return_after_trip(roster, own, is_eligible) {
            return decision;
        }
        self.displaced_from = None;
        self.better(roster, (server, own), Candidate::is_listed)
            .map_or(MoveDecision::Stay, |_| MoveDecision::Wait)
    }

    /// Where the session's zone or key would place it among the servers that are `open`, if that is not where it is.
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
        // A list that lacks the server which is serving this session is wrong, so keys are not moved by it.
        if !roster.rules().keys_agree() || !own.is_listed() {
            return None;
        }
        let peers = open().filter(|(_, it)| it.is_remote == own.is_remote);
        let (winner, _) = rendezvous(peers.chain([(server, own)]), &self.key)?;
        (winner != server).then(|| Goal::Server(winner.clone(), f64::INFINITY))
    }

    /// Decides whether a displaced session returns to its old server. One session goes as the breaker's trial, and
    /// the rest when that has passed. Under a policy that balances load, they fill the server only up to its share.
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
