//! One session's walk through the servers: tier by tier, and within a tier as the policy says.
//!
//! Least connections is the **checked pick**. Published counts are always a little old, so clients that take the
//! minimum all take the same server. Here the server, which knows its true count, has the last word:
//!
//! 1. The client proposes the least loaded server. Its hello carries a **ceiling**: the runner-up's load or the
//!    mean, whichever is larger. A lone candidate gets none.
//! 2. If the server's true load is at or under the ceiling, it admits the session. That is the usual case.
//! 3. Otherwise it refuses, and the client knows that its view is stale. It does not go down the same stale order as
//!    everyone else. It asks up to three servers, drawn at random by weight, for a **seat**: each counts the client
//!    in and tells its load. The client keeps the lowest seat and gives the others back. This is the power of random
//!    choices, on exact counts.
//!
//! Seats in flight blur the counts that others compare, so comparisons [take turns](Pick::wants_turn), and a refused
//! session that is part of a [wave](super::wave) joins the next wave instead. Plain servers cannot check a pick, and
//! get [water-filling](super::water_filling).

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use crate::placement::policy::{self, Policy};
use crate::placement::roster::Roster;
use crate::placement::water_filling::{by_deficit, by_water_filling};
use crate::placement::wave::{self, WavePosition};
use crate::rebalance::offer::Offer;
use crate::sample::PICK_SAMPLE;
use crate::servers::candidate::Tier;
use crate::servers::table::Entry;

/// How many servers are asked for a seat at once. It is also the most that a move for balance tries, one after
/// another.
const SEATS: usize = 3;
/// A pick's first refusals, one for each wave, do not rule their servers out.
const FREE_REFUSALS: u8 = 3;

/// The dials to make next, all at once.
#[derive(Clone, Debug, PartialEq)]
pub enum Round<K> {
    /// Ask one server to take the session, provided that its load is at or under the ceiling.
    Checked {
        /// The best server, as far as the roster knows.
        server: K,
        /// Infinite when load does not matter, or there is nowhere else to go.
        ceiling: f64,
    },
    /// Ask each of these servers for a seat, keep the lowest and give the others back.
    Seats(Vec<K>),
}

impl<K> Round<K> {
    /// The servers to dial.
    pub fn servers(&self) -> &[K] {
        match self {
            Self::Checked { server, .. } => std::slice::from_ref(server),
            Self::Seats(servers) => servers,
        }
    }

    /// Converts each server, as from its address to a dial of it.
    pub fn map<T>(self, mut convert: impl FnMut(K) -> T) -> Round<T> {
        match self {
            Self::Checked { server, ceiling } => {
                Round::Checked { server: convert(server), ceiling }
            }
            Self::Seats(servers) => Round::Seats(servers.into_iter().map(convert).collect()),
        }
    }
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
    /// The server of the latest proposal, if it may be asked again after refusing the ceiling.
    proposed: Option<K>,
    asked: BTreeSet<K>,
    /// The servers that have refused a ceiling after the free refusals, and were given one more chance. That keeps a
    /// hot key on its first servers under a hash bound, when the bound rises as other processes land.
    asked_again: BTreeSet<K>,
    /// The server that the session has just lost.
    lost: Option<K>,
    /// The last round's server and position in its wave, if that round was a proposal by least connections.
    last_proposal: Option<(K, WavePosition)>,
    has_begun: bool,
    /// How many of this pick's ceilings have been refused.
    refusals: u8,
    /// Whether seats may be compared while there are eligible servers.
    may_compare: bool,
}

impl<K> Default for Pick<K> {
    fn default() -> Self {
        Self::new(Arc::default())
    }
}

impl<K> Pick<K> {
    /// A pick for a session that has no server.
    pub fn new(key: Arc<[u8]>) -> Self {
        Self {
            key,
            goal: Goal::Anywhere,
            proposed: None,
            asked: BTreeSet::new(),
            asked_again: BTreeSet::new(),
            lost: None,
            last_proposal: None,
            has_begun: false,
            refusals: 0,
            may_compare: true,
        }
    }

    /// Makes this the pick of a session that has lost `server`. That server now seems the least loaded and may well
    /// be dead, so least connections asks it last. Otherwise nearly every failover would waste a dial on it.
    pub fn after_losing(self, server: K) -> Self {
        Self { lost: Some(server), ..self }
    }

    /// Whether the session must leave its server, as opposed to doing better elsewhere.
    pub fn must_leave(&self) -> bool {
        matches!(self.goal, Goal::Anywhere)
    }

    /// Records that the wait for a [turn](Self::wants_turn) has timed out. The pick waits for no other, and goes
    /// round robin where it would have compared seats.
    pub fn missed_turn(&mut self) {
        self.may_compare = false;
    }

    /// The last proposal's position in its wave, by which its ceiling is settled when the hello is written.
    pub fn wave_position(&self) -> Option<WavePosition> {
        self.last_proposal.as_ref().map(|(_, wave_position)| *wave_position)
    }

    /// How long the search may wait to begin. A move for balance must not come after its offer has lapsed, since the
    /// server will have asked another session by then.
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
    /// Makes this the pick of a session that is to leave `server` on the terms of `offer`.
    pub fn leaving(mut self, server: K, offer: Offer) -> Self {
        self.asked.insert(server.clone());
        if offer == Offer::ANYWHERE { self } else { self.toward(Goal::Improvement(server, offer)) }
    }

    /// The next round, or `None` once every candidate has been asked.
    pub fn next_round(&mut self, roster: &mut Roster<K>, rng: &mut Rng) -> Option<Round<K>> {
        let mut position = roster.position;
        let worst = self.worst_tier(roster)?;
        let mut tiers = Tier::ASKED.into_iter().take_while(|tier| *tier <= worst);
        let (round, wave_position) = tiers.find_map(|tier| {
            let among = Some(self.candidates(roster, tier)).filter(|among| !among.is_empty())?;
            self.choose(roster, tier, &among, &mut position, rng)
        })?;
        let servers = round.servers();
        let mut is_wave = false;
        for server in servers {
            roster.update(server, |server| {
                server.breaker.admit_session();
                server.proposals += u64::from(matches!(round, Round::Checked { .. }));
                is_wave |= server.estimate.dialing > 0;
            });
            self.asked.insert(server.clone());
        }
        // Once a wave comes back to a server that it is already dialling, it spreads beyond the sample.
        if is_wave && roster.servers.has_sample() {
            roster.servers.rotate_sample(rng);
        }
        self.last_proposal = wave_position
            .zip(servers.first())
            .map(|(wave_position, server)| (server.clone(), wave_position));
        self.proposed = match (&round, &self.goal) {
            (Round::Checked { server, .. }, Goal::Anywhere | Goal::Zone) => Some(server.clone()),
            _ => self.proposed.take(),
        };
        roster.position = position;
        roster.expected_reconnects = roster.expected_reconnects.saturating_sub(1);
        self.has_begun = true;
        Some(round)
    }

    /// Whether the next round should wait until few others like it are running. There are two such rounds:
    ///
    /// - A comparison of seats after a failed proposal. Many at once would mostly count each other's seats.
    /// - A round after a hash bound has been refused. A wave that tried again at its first refusal would take the
    ///   servers that have yet to answer for empty, and scatter its key over them.
    pub fn wants_turn(&self, roster: &Roster<K>) -> bool {
        match roster.rules().policy {
            Policy::Hash => self.refusals > 0 && self.may_compare,
            _ => self.last_proposal.is_some() && self.compares_seats(roster),
        }
    }

    /// Records that `server` has refused the ceiling, and returns whether it may be asked again. It may still be the
    /// best server there is.
    pub fn above_ceiling(&mut self, server: &K) -> bool {
        self.refusals = self.refusals.saturating_add(1);
        let proposed = self.proposed.take_if(|proposed| proposed == server);
        // An even split that left out the servers which have refused an earlier wave would not be even.
        let is_free = self.refusals <= FREE_REFUSALS;
        let may_ask_again = |server| is_free || self.asked_again.insert(server);
        proposed.is_some_and(may_ask_again) && self.asked.remove(server)
    }

    /// Whether a custom policy kept this finished pick from some server. Its failure then says nothing about other
    /// keys.
    pub fn was_selective(&self, roster: &Roster<K>) -> bool {
        matches!(roster.rules().policy, Policy::Custom(_))
            && Tier::ASKED.into_iter().any(|tier| !self.candidates(roster, tier).is_empty())
    }

    fn worst_tier(&self, roster: &Roster<K>) -> Option<Tier> {
        let is_local = |server| roster.get(server).is_some_and(|it| !it.is_remote);
        Some(match &self.goal {
            Goal::Anywhere => Tier::Remembered,
            Goal::Improvement(..) if self.asked.len() > SEATS => return None,
            Goal::Improvement(from, _) if is_local(from) => Tier::Eligible,
            Goal::Zone => Tier::Eligible,
            Goal::Server(..) | Goal::Improvement(..) => Tier::EligibleRemote,
        })
    }

    fn candidates<'a>(&self, roster: &'a Roster<K>, tier: Tier) -> Vec<Entry<'a, K>> {
        let breakers_apply = roster.breakers_apply();
        let is_in_tier = |(_, it): &Entry<'_, K>| it.tier(breakers_apply) == tier;
        let of_all = || self.unasked(roster.entries().filter(is_in_tier), roster.size());
        if roster.rules().policy != Policy::LeastConnections {
            return of_all();
        }
        let sampled = roster.servers.sampled().filter(is_in_tier);
        let mut among = self.unasked(sampled, roster.size().min(PICK_SAMPLE));
        if among.is_empty() && roster.servers.has_sample() {
            among = of_all();
        }
        if self.lost.is_some() && among.len() > 1 {
            among.retain(|(server, _)| self.lost.as_ref() != Some(server));
        }
        among
    }

    /// Those of `servers` that the session may still ask. `most` is the capacity to allocate.
    fn unasked<'a>(
        &self,
        servers: impl Iterator<Item = Entry<'a, K>>,
        most: usize,
    ) -> Vec<Entry<'a, K>> {
        let mut among = Vec::with_capacity(most);
        among.extend(servers);
        if let Goal::Server(goal, _) = &self.goal {
            among.retain(|(server, _)| *server == goal);
        }
        if !self.asked.is_empty() {
            among.retain(|(server, _)| !self.asked.contains(server));
        }
        among
    }

    /// Whether least connections is to compare seats among eligible servers, rather than to propose one.
    fn compares_seats(&self, roster: &Roster<K>) -> bool {
        let was_in_wave = self.last_proposal.as_ref().is_some_and(|(server, wave_position)| {
            roster.get(server).is_some_and(|server| wave_position.is_followed(server))
        });
        self.has_begun && self.may_compare && !was_in_wave
    }

    fn choose(
        &self,
        roster: &Roster<K>,
        tier: Tier,
        among: &[Entry<'_, K>],
        position: &mut Option<f64>,
        rng: &mut Rng,
    ) -> Option<(Round<K>, Option<WavePosition>)> {
        const ANY_LOAD: f64 = f64::INFINITY;
        let rules = roster.rules();
        let mut wave_position = None;
        let (server, ceiling) = match (&self.goal, &rules.policy) {
            (Goal::Server(server, ceiling), _) => (server, *ceiling),
            (Goal::Improvement(_, offer), _) => improve(among, *offer, rng)?,
            (_, Policy::LeastConnections) if among.iter().any(|(_, it)| it.estimate.is_plain()) => {
                let is_reconnect =
                    roster.expected_reconnects > 0 && roster.listeners != Some(NonZeroU32::MIN);
                let server = match is_reconnect {
                    true => by_deficit(among, rng)?,
                    false => by_water_filling(among, roster.listeners, rng)?,
                };
                (server, ANY_LOAD)
            }
            (_, Policy::LeastConnections) if !tier.is_eligible() || self.compares_seats(roster) => {
                return Some((Round::Seats(draw_for_seats(among, rng)), None));
            }
            (_, Policy::LeastConnections) if self.may_compare => {
                let (server, ceiling, last_proposal) =
                    wave::propose(among, self.refusals, position, rng)?;
                wave_position = Some(last_proposal);
                (server, ceiling)
            }
            (_, Policy::LeastConnections | Policy::RoundRobin) => {
                (policy::round_robin(among, position, rng)?, ANY_LOAD)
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
        Some((Round::Checked { server: server.clone(), ceiling }, wave_position))
    }
}

/// Chooses among the candidates that are under the ceiling which `offer` sets for them, at random by their room.
/// Always taking the least loaded would send every client to the same one.
fn improve<'a, K>(among: &[Entry<'a, K>], offer: Offer, rng: &mut Rng) -> Option<(&'a K, f64)> {
    policy::weighted_choice(among.iter().filter_map(|(server, it)| {
        let ceiling = offer.ceiling_for(it.count());
        let room = (ceiling - it.load()) / it.summary.step;
        (room >= 0.0).then(|| ((*server, ceiling), rng.f64(), room.floor() + 1.0))
    }))
}

/// Up to [`SEATS`] candidates at random by weight.
fn draw_for_seats<K: Clone>(among: &[Entry<'_, K>], rng: &mut Rng) -> Vec<K> {
    let mut drawn: Vec<_> = (among.iter())
        .map(|(server, it)| (policy::exponential(rng.f64(), it.summary.capacity), *server))
        .collect();
    if drawn.len() > SEATS {
        drawn.select_nth_unstable_by(SEATS, |a, b| a.0.total_cmp(&b.0));
    }
    drawn.into_iter().take(SEATS).map(|(_, server)| server.clone()).collect()
}
