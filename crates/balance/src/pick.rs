//! The checked pick.
//!
//! Published counts are always a little old, so clients that take the minimum all take the same
//! server. Here the minimum is only a proposal, which the server checks against its true count. If
//! it refuses, the view is known to be stale, and the client compares seats on servers drawn at
//! random instead of going down the same stale order as everyone else.

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::count::Count;
use crate::offer::Offer;
use crate::roster::{Rank, Roster};

/// How many servers are asked for a seat at once, and how many in turn for a move.
const SEATS: usize = 3;

/// The dials to make next, all at once.
#[derive(Clone, Debug, PartialEq)]
pub enum Round<K> {
    /// Ask one server to take the session, provided that its load is at or under the ceiling.
    Checked {
        /// The best, as far as the roster knows.
        server: K,
        /// Infinite when there is nowhere else to go.
        ceiling: f64,
    },
    /// Ask each for a seat, keep the lowest and give the others back.
    Seats(Vec<K>),
}

/// One session's search for a server.
#[derive(Debug)]
pub struct Pick<K> {
    begun: bool,
    proposed: Option<K>,
    asked: BTreeSet<K>,
    /// Set when the session may go only where that is an improvement.
    offer: Option<Offer>,
}

impl<K> Default for Pick<K> {
    fn default() -> Self {
        Self { begun: false, proposed: None, asked: BTreeSet::new(), offer: None }
    }
}

impl<K: Ord + Clone> Pick<K> {
    /// The search of a session that `server` has offered a move.
    pub fn leaving(server: K, offer: Offer) -> Self {
        let offer = Some(offer).filter(|offer| *offer != Offer::ANYWHERE);
        Self { asked: [server].into(), offer, ..Self::default() }
    }

    /// The next round, or `None` once every candidate has been asked.
    pub fn next_round(&mut self, roster: &Roster<K>, rng: &mut Rng) -> Option<Round<K>> {
        let unasked = || roster.ranked().filter(|(server, ..)| !self.asked.contains(server));
        let best = unasked().map(|(_, rank, _)| rank).min()?;
        let candidates: Vec<_> = (unasked().filter(|(_, rank, _)| *rank == best))
            .map(|(server, _, count)| (server, count))
            .collect();

        if let Some(offer) = self.offer {
            let may_ask = best == Rank::Eligible && self.asked.len() <= SEATS;
            let (server, ceiling) = improve(&candidates, offer, rng).filter(|_| may_ask)?;
            self.asked.insert(server.clone());
            return Some(Round::Checked { server: server.clone(), ceiling });
        }
        let first = !std::mem::replace(&mut self.begun, true);
        if first && best == Rank::Eligible {
            let (server, ceiling) = propose(&candidates, rng)?;
            self.asked.insert(server.clone());
            self.proposed = Some(server.clone());
            return Some(Round::Checked { server: server.clone(), ceiling });
        }
        let drawn = draw(candidates, rng);
        self.asked.extend(drawn.iter().cloned());
        Some(Round::Seats(drawn))
    }

    /// `server` refused the ceiling. It may still have the lowest seat, so it can be drawn again.
    /// Returns false if it was given no ceiling, and so had no business refusing one.
    pub fn above_ceiling(&mut self, server: &K) -> bool {
        self.proposed.take_if(|proposed| proposed == server).is_some() && self.asked.remove(server)
    }
}

/// The least loaded candidate, ties at random, and its ceiling: the runner-up's load or the mean,
/// whichever is larger.
fn propose<'a, K>(candidates: &[(&'a K, Count)], rng: &mut Rng) -> Option<(&'a K, f64)> {
    let load = |index: &usize| candidates[*index].1.load();
    let lowest = (0..candidates.len()).map(|index| load(&index)).reduce(f64::min)?;
    let ties: Vec<_> = (0..candidates.len()).filter(|index| load(index) == lowest).collect();
    let chosen = rng.choice(ties)?;

    let others = (0..candidates.len()).filter(|index| *index != chosen);
    let runner_up = others.map(|index| load(&index)).fold(f64::INFINITY, f64::min);
    let sum = |part: fn(Count) -> f64| candidates.iter().map(|(_, c)| part(*c)).sum::<f64>();
    let mean = sum(|count| count.connections.into()) / sum(Count::capacity);
    Some((candidates[chosen].0, runner_up.max(mean)))
}

/// A candidate under the ceiling that `offer` sets for it, at random by its room there. The least
/// loaded would draw every client at once.
fn improve<'a, K>(
    candidates: &[(&'a K, Count)],
    offer: Offer,
    rng: &mut Rng,
) -> Option<(&'a K, f64)> {
    let mut enter = |&(server, count): &(&'a K, Count)| {
        let ceiling = offer.ceiling_for(count);
        let room = (ceiling - count.load()) / count.step();
        (room >= 0.0).then(|| (clock(room.floor() + 1.0, rng), server, ceiling))
    };
    let winner = candidates.iter().filter_map(&mut enter).min_by(|a, b| a.0.total_cmp(&b.0));
    winner.map(|(_, server, ceiling)| (server, ceiling))
}

/// When an exponential clock of this `rate` rings. Each wins a race in proportion to its rate.
fn clock(rate: f64, rng: &mut Rng) -> f64 {
    -rng.f64().ln() / rate
}

/// Up to [`SEATS`] candidates at random by weight.
fn draw<K: Clone>(candidates: Vec<(&K, Count)>, rng: &mut Rng) -> Vec<K> {
    let mut race: Vec<_> = (candidates.into_iter())
        .map(|(server, count)| (clock(count.capacity(), rng), server))
        .collect();
    if race.len() > SEATS {
        race.select_nth_unstable_by(SEATS, |a, b| a.0.total_cmp(&b.0));
    }
    race.into_iter().take(SEATS).map(|(_, server)| server.clone()).collect()
}
