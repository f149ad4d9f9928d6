//! One session's walk through the servers: tier by tier, and within a tier as the policy says.
//!
//! Least connections is the checked pick. Published counts are always a little old, so clients that
//! take the minimum all take the same server. Here the minimum is only a proposal, which the server
//! checks against its true count. If it refuses, the view is known to be stale, and the client compares
//! seats on servers drawn at random instead of going down the same stale order as everyone else.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use crate::placement::policy::{self, Policy};
use crate::placement::roster::Roster;
use crate::placement::water_filling::by_water_filling;
use crate::rebalance::offer::Offer;
use crate::servers::candidate::Tier;
use crate::servers::table::Entry;

/// How many servers are asked for a seat at once, and how many in turn for a move.
const SEATS: usize = 3;

/// The dials to make next, all at once.
#[derive(Clone, Debug, PartialEq)]
pub enum Round<K> {
    /// Ask one server to take the session, provided that its load is at or under the ceiling.
    Checked {
        /// The best, as far as the roster knows.
        server: K,
        /// Infinite when load does not matter, or there is nowhere else to go.
        ceiling: f64,
    },
    /// Ask each for a seat, keep the lowest and give the others back.
    Seats(Vec<K>),
}

/// Where a session may go.
#[derive(Clone, Debug)]
pub(crate) enum Goal<K> {
    Anywhere,
    /// To an eligible server in the client's zone.
    Zone,
    /// To this server, if it is eligible and at or under the ceiling.
    Server(K, f64),
    /// From this server to one where it lowers the imbalance, but not out of the client's zone.
    Improvement(K, Offer),
}

/// One session's search for a server.
#[derive(Clone, Debug)]
pub struct Pick<K> {
    key: Arc<[u8]>,
    goal: Goal<K>,
    proposed: Option<K>,
    asked: BTreeSet<K>,
    /// Those that have refused a ceiling, and have been given another chance.
    asked_again: BTreeSet<K>,
    begun: bool,
}

impl<K> Default for Pick<K> {
    fn default() -> Self {
        Self::new(Arc::default())
    }
}

impl<K> Pick<K> {
    /// The search of a session that has no server.
    pub fn new(key: Arc<[u8]>) -> Self {
        let (asked, asked_again) = (BTreeSet::new(), BTreeSet::new());
        Self { key, goal: Goal::Anywhere, proposed: None, asked, asked_again, begun: false }
    }

    /// How long it may wait for its turn. A move that comes after its offer has lapsed is one too many.
    pub fn longest_wait(&self) -> Duration {
        match self.goal {
            Goal::Improvement(..) => Offer::STANDS_FOR / 2,
            _ => Duration::MAX,
        }
    }

    pub(crate) fn toward(self, goal: Goal<K>) -> Self {
        Self { goal, ..self }
    }
}

impl<K: Ord + Clone> Pick<K> {
    /// Makes it the search of a session that is to leave `server` on the terms of `offer`.
    pub fn leaving(mut self, server: K, offer: Offer) -> Self {
        self.asked.insert(server.clone());
        if offer == Offer::ANYWHERE { self } else { self.toward(Goal::Improvement(server, offer)) }
    }

    /// The next round, or `None` once every candidate has been asked.
    pub fn next_round(&mut self, roster: &mut Roster<K>, rng: &mut Rng) -> Option<Round<K>> {
        let (mut position, worst) = (roster.position, self.worst_tier(roster)?);
        let round = Tier::ASKED.into_iter().take_while(|tier| *tier <= worst).find_map(|tier| {
            let among = Some(self.candidates(roster, tier)).filter(|among| !among.is_empty())?;
            self.choose(roster, tier, &among, &mut position, rng)
        })?;
        let servers = match &round {
            Round::Checked { server, .. } => std::slice::from_ref(server),
            Round::Seats(servers) => servers,
        };
        for server in servers {
            roster.admit_session(server);
            self.asked.insert(server.clone());
        }
        self.proposed = match (&round, &self.goal) {
            (Round::Checked { server, .. }, Goal::Anywhere | Goal::Zone) => Some(server.clone()),
            _ => self.proposed.take(),
        };
        (roster.position, self.begun) = (position, true);
        Some(round)
    }

    /// `server` refused the ceiling. It may still be the best there is, so it can be asked once more.
    /// Returns false if it will not be.
    pub fn above_ceiling(&mut self, server: &K) -> bool {
        let proposed = self.proposed.take_if(|proposed| proposed == server);
        proposed.is_some_and(|server| self.asked_again.insert(server)) && self.asked.remove(server)
    }

    fn worst_tier(&self, roster: &Roster<K>) -> Option<Tier> {
        let is_at_home = |server| roster.get(server).is_some_and(|it| !it.foreign);
        Some(match &self.goal {
            Goal::Anywhere => Tier::Remembered,
            Goal::Improvement(..) if self.asked.len() > SEATS => return None,
            Goal::Improvement(from, _) if is_at_home(from) => Tier::Eligible,
            Goal::Zone => Tier::Eligible,
            Goal::Server(..) | Goal::Improvement(..) => Tier::EligibleAbroad,
        })
    }

    fn candidates<'a>(&self, roster: &'a Roster<K>, tier: Tier) -> Vec<Entry<'a, K>> {
        let (heed, mut among) =
            (roster.heeds_breakers(), Vec::with_capacity(roster.entries().len()));
        among.extend(roster.entries().filter(|(_, it)| it.tier(heed) == tier));
        if let Goal::Server(goal, _) = &self.goal {
            among.retain(|(server, _)| *server == goal);
        }
        if !self.asked.is_empty() {
            among.retain(|(server, _)| !self.asked.contains(server));
        }
        among
    }

    fn choose(
        &self,
        roster: &Roster<K>,
        tier: Tier,
        among: &[Entry<'_, K>],
        position: &mut Option<f64>,
        rng: &mut Rng,
    ) -> Option<Round<K>> {
        const ANY_LOAD: f64 = f64::INFINITY;
        let rules = roster.rules();
        let (server, ceiling) = match (&self.goal, &rules.policy) {
            (Goal::Server(server, ceiling), _) => (server, *ceiling),
            (Goal::Improvement(_, offer), _) => improve(among, *offer, rng)?,
            (_, Policy::LeastConnections) if among.iter().any(|(_, it)| it.estimate.is_plain()) => {
                (by_water_filling(among, roster.clients, rng)?, ANY_LOAD)
            }
            (_, Policy::LeastConnections) if self.begun || !tier.is_eligible() => {
                return Some(Round::Seats(draw(among, rng)));
            }
            (_, Policy::LeastConnections) => policy::least_loaded(among, rng)?,
            (_, Policy::RoundRobin) => {
                // Clients that all began with the same server would make a herd.
                let last = position.unwrap_or_else(|| rng.f64());
                let (server, turn) = policy::next_in_turn(among, last)?;
                *position = Some(turn);
                (server, ANY_LOAD)
            }
            (_, Policy::Random) => (policy::at_random(among, rng)?, ANY_LOAD),
            (_, Policy::ResponseTime) => (policy::by_round_trip(among, rng)?, ANY_LOAD),
            (_, Policy::Hash) => {
                let ceiling = rules.hash_bound.map(|bound| policy::bounded_ceiling(among, bound));
                let fits = |(_, it): &Entry<'_, K>| ceiling.is_none_or(|most| it.load() <= most);
                let (server, _) =
                    policy::rendezvous(among.iter().copied().filter(fits), &self.key)?;
                (server, ceiling.unwrap_or(ANY_LOAD))
            }
            (_, Policy::Custom(custom)) => (custom.choose(among, &self.key, rng)?, ANY_LOAD),
        };
        Some(Round::Checked { server: server.clone(), ceiling })
    }
}

/// A candidate under the ceiling that `offer` sets for it, at random by its room there. The least
/// loaded would draw every client at once.
fn improve<'a, K>(among: &[Entry<'a, K>], offer: Offer, rng: &mut Rng) -> Option<(&'a K, f64)> {
    policy::race(among.iter().filter_map(|(server, it)| {
        let (count, ceiling) = (it.count(), offer.ceiling_for(it.count()));
        let room = (ceiling - count.load()) / count.step();
        (room >= 0.0).then(|| ((*server, ceiling), rng.f64(), room.floor() + 1.0))
    }))
}

/// Up to [`SEATS`] candidates at random by weight.
fn draw<K: Clone>(among: &[Entry<'_, K>], rng: &mut Rng) -> Vec<K> {
    let mut race: Vec<_> = (among.iter())
        .map(|(server, it)| (policy::clock(rng.f64(), it.summary.capacity), *server))
        .collect();
    if race.len() > SEATS {
        race.select_nth_unstable_by(SEATS, |a, b| a.0.total_cmp(&b.0));
    }
    race.into_iter().take(SEATS).map(|(_, server)| server.clone()).collect()
}
