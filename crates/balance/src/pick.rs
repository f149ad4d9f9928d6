//! The checked pick.
//!
//! Published counts are always a little old, so clients that take the minimum all take the same
//! server. Here the minimum is only a proposal, which the server checks against its true count. If
//! it refuses, the view is known to be stale, and the client compares seats on servers drawn at
//! random instead of going down the same stale order as everyone else.

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::count::Count;
use crate::roster::{Rank, Roster};

/// How many servers are asked for a seat at once.
const SEATS: usize = 3;

/// The dials to make next, all at once.
#[derive(Clone, Debug, PartialEq)]
pub enum Round<K> {
    /// Ask one server for a session, provided that its load is at or under the ceiling.
    Checked {
        /// The least loaded, as far as the roster knows.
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
}

impl<K> Default for Pick<K> {
    fn default() -> Self {
        Self { begun: false, proposed: None, asked: BTreeSet::new() }
    }
}

impl<K: Ord + Clone> Pick<K> {
    /// The next round, or `None` once every candidate has been asked.
    pub fn next_round(&mut self, roster: &Roster<K>, rng: &mut Rng) -> Option<Round<K>> {
        let unasked = || roster.ranked().filter(|(server, ..)| !self.asked.contains(server));
        let best = unasked().map(|(_, rank, _)| rank).min()?;
        let candidates: Vec<_> = (unasked().filter(|(_, rank, _)| *rank == best))
            .map(|(server, _, count)| (server, count))
            .collect();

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
    let sum = |part: fn(&Count) -> u32| -> f64 {
        candidates.iter().map(|(_, count)| f64::from(part(count))).sum()
    };
    let mean = sum(|count| count.connections) / sum(|count| count.weight.get());
    Some((candidates[chosen].0, runner_up.max(mean)))
}

/// Up to [`SEATS`] candidates at random by weight: the winners of a race of exponential clocks.
fn draw<K: Clone>(candidates: Vec<(&K, Count)>, rng: &mut Rng) -> Vec<K> {
    let mut race: Vec<_> = (candidates.into_iter())
        .map(|(server, count)| (-rng.f64().ln() / f64::from(count.weight.get()), server))
        .collect();
    if race.len() > SEATS {
        race.select_nth_unstable_by(SEATS, |a, b| a.0.total_cmp(&b.0));
    }
    race.into_iter().take(SEATS).map(|(_, server)| server.clone()).collect()
}
