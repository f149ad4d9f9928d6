//! The balancing policies: which server of one tier to ask next. A pick gets its fallbacks by asking again without
//! the servers that it has tried.

use std::fmt;
use std::sync::Arc;

use fastrand::Rng;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::servers::candidate::{Candidate, Summary};
use crate::servers::table::Entry;

/// Round trips count as at least this many seconds, since smaller differences come from scheduling and not from
/// servers.
const SHORTEST_ROUND_TRIP: f64 = 1e-3;

type Score = dyn Fn(&[u8], &Candidate) -> Option<f64> + Send + Sync;

/// Where sessions go, among the servers that are neither full, draining nor tripped.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Policy {
    /// To the fewest connections per weight. Only these sessions are rebalanced.
    #[default]
    LeastConnections,
    /// To each server in turn, as often as its weight says.
    RoundRobin,
    /// At random, in proportion to weight.
    Random,
    /// At random, in proportion to weight over the recent round trip.
    ResponseTime,
    /// To the server that the session's key has in every client.
    Hash,
    /// Made by [`Policy::custom`].
    Custom(CustomPolicy),
}

impl Policy {
    /// Scores each server for the key of a session. The lowest is asked first, ties at random, and
    /// one with no score is never asked.
    ///
    /// `score` runs under the client's lock, so it must be quick and must not use the client.
    ///
    /// ```
    /// # use zklb_balance::Policy;
    /// // Fills one server after another, so that the rest can be switched off.
    /// let pack = Policy::custom(|_key, server| Some(-server.load()));
    /// ```
    pub fn custom(
        score: impl Fn(&[u8], &Candidate) -> Option<f64> + Send + Sync + 'static,
    ) -> Self {
        Self::Custom(CustomPolicy(Arc::new(score)))
    }
}

/// An application's own scoring function, as [`Policy::custom`] wraps it. It equals only its own clones.
#[derive(Clone)]
pub struct CustomPolicy(Arc<Score>);

impl PartialEq for CustomPolicy {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for CustomPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomPolicy").finish_non_exhaustive()
    }
}

/// The least loaded server, and its ceiling: the runner-up's load or the mean, whichever is larger.
pub(crate) fn least_loaded<'a, K>(among: &[Entry<'a, K>], rng: &mut Rng) -> Option<(&'a K, f64)> {
    let mut first = f64::INFINITY;
    let mut second = f64::INFINITY;
    let scores = among.iter().map(|(server, it)| (*server, it.load())).inspect(|&(_, load)| {
        if load < second {
            second = first.max(load);
            first = first.min(load);
        }
    });
    let server = lowest(scores, rng)?;
    Some((server, second.max(mean_load(among))))
}

pub(crate) fn mean_load<K>(among: &[Entry<'_, K>]) -> f64 {
    let (connections, capacity) = totals(among);
    connections / capacity
}

/// Weighted round robin: returns the next server after `position`, and advances that. The first position is random,
/// since clients that all began with the same server would make a herd.
pub(crate) fn round_robin<'a, K>(
    among: &[Entry<'a, K>],
    position: &mut Option<f64>,
    rng: &mut Rng,
) -> Option<&'a K> {
    let (server, turn) = next_in_turn(among, position.unwrap_or_else(|| rng.f64()))?;
    *position = Some(turn);
    Some(server)
}

/// Each server has turns on a shared timeline, as frequent as its capacity and offset by a hash of its address. This
/// returns the first turn after `position`, and its place on the timeline. No state is kept for any server, so the
/// list may change between calls.
pub(crate) fn next_in_turn<'a, K>(among: &[Entry<'a, K>], position: f64) -> Option<(&'a K, f64)> {
    let turn = |&(server, it): &Entry<'a, K>| {
        let Summary { capacity, step, .. } = it.summary;
        let phase = unit_interval(it.address_hash);
        let rounds = (position * capacity) as i64 as f64;
        let this_round = (rounds + phase) * step;
        (server, if this_round > position { this_round } else { (rounds + 1.0 + phase) * step })
    };
    among.iter().map(turn).reduce(|a, b| if b.1 < a.1 { b } else { a })
}

pub(crate) fn at_random<'a, K>(among: &[Entry<'a, K>], rng: &mut Rng) -> Option<&'a K> {
    weighted_choice(among.iter().map(|(server, it)| (*server, rng.f64(), it.summary.capacity)))
}

/// Draws a server in proportion to its capacity over the [average](crate::servers::ewma) time of its calls. Timeouts
/// count as samples and errors do not, since failing fast is no merit. A server with no recent call counts with the
/// others' mean, or with the time of its handshakes if that is longer: a handshake runs no handler, so it can only
/// prove a server slow.
pub(crate) fn by_round_trip<'a, K>(among: &[Entry<'a, K>], rng: &mut Rng) -> Option<&'a K> {
    let measured = among.iter().filter_map(|(_, it)| it.calls.seconds());
    let (sum, count) = measured.fold((0.0, 0_u32), |(sum, count), time| (sum + time, count + 1));
    let typical = sum / f64::from(count.max(1));
    weighted_choice(among.iter().map(|(server, it)| {
        let guess = || typical.max(it.handshakes.seconds().unwrap_or(0.0));
        let seconds = it.calls.seconds().unwrap_or_else(guess).max(SHORTEST_ROUND_TRIP);
        (*server, rng.f64(), it.summary.capacity / seconds)
    }))
}

/// Weighted rendezvous hashing. Clients of all releases must agree on the result, so this must never change. A slow
/// start is ignored, because no two clients see the same moment of it.
pub(crate) fn rendezvous<'a, K: 'a>(
    among: impl Iterator<Item = Entry<'a, K>>,
    key: &[u8],
) -> Option<Entry<'a, K>> {
    let key = xxh3_64(key).to_le_bytes();
    weighted_choice(among.map(|entry @ (_, it)| {
        (entry, unit_interval(xxh3_64_with_seed(&key, it.address_hash)), it.weight().get().into())
    }))
}

/// The ceiling of hashing with bounded loads: the highest load at which one more session leaves a server within
/// `bound` times its share, rounded up. With a bound of 1 or more, some server is always under it.
pub(crate) fn bounded_ceiling<K>(among: &[Entry<'_, K>], bound: f64) -> f64 {
    let (connections, capacity) = totals(among);
    if among.len() > 1 {
        (bound * (connections + 1.0) / capacity).next_down()
    } else {
        f64::INFINITY
    }
}

impl CustomPolicy {
    pub(crate) fn choose<'a, K>(
        &self,
        among: &[Entry<'a, K>],
        key: &[u8],
        rng: &mut Rng,
    ) -> Option<&'a K> {
        lowest(among.iter().filter_map(|(server, it)| Some((*server, self.0(key, it)?))), rng)
    }
}

/// The sums of the servers' connections and of their capacities.
fn totals<K>(among: &[Entry<'_, K>]) -> (f64, f64) {
    let add = |(connections, capacity), (_, it): &Entry<'_, K>| {
        (connections + it.summary.size, capacity + it.summary.capacity)
    };
    among.iter().fold((0.0, 0.0), add)
}

/// The item with the lowest score, ties at random. A score of NaN never wins.
fn lowest<T>(scores: impl Iterator<Item = (T, f64)>, rng: &mut Rng) -> Option<T> {
    let mut best = f64::INFINITY;
    let mut ties = Vec::new();
    for (item, score) in scores {
        if score < best {
            best = score;
            ties.clear();
        }
        if score == best {
            ties.push(item);
        }
    }
    rng.choice(ties)
}

/// An exponential variate of this `rate`, from a `draw` that is uniform between 0 and 1.
pub(crate) fn exponential(draw: f64, rate: f64) -> f64 {
    -draw.ln() / rate
}

/// Chooses among `(item, draw, rate)` the item with the lowest [`exponential`] variate. Each item wins in proportion
/// to its rate.
pub(crate) fn weighted_choice<T>(items: impl Iterator<Item = (T, f64, f64)>) -> Option<T> {
    let mut best = f64::INFINITY;
    let mut winner = None;
    for (item, draw, rate) in items {
        // -ln(x) is at least 1 - x, which rules out nearly every item without a logarithm.
        if 1.0 - draw <= best * rate && exponential(draw, rate) <= best {
            best = exponential(draw, rate);
            winner = Some(item);
        }
    }
    winner
}

/// Maps a hash into (0, 1].
fn unit_interval(hash: u64) -> f64 {
    ((hash >> 11) as i64 + 1) as f64 / (1_u64 << 53) as f64
}

#[cfg(test)]
mod tests;
