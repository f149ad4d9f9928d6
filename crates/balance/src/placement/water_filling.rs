//! Least connections among plain servers, which have no handshake to check a pick: randomized water-filling.
//!
//! The counts are old, and other listeners act on the same ones. A listener that holds a quarter of the connections
//! can expect three arrivals elsewhere for each of its own, so its **scale** is four. It counts what it has added
//! since the last counts fourfold, works out the level to which the others' next arrivals would fill the servers,
//! and draws a server in proportion to its room below that level. Listeners count each other in ZooKeeper and the
//! scale is never more than their number, so a lone one always takes the least loaded.
//!
//! One of several listeners cannot know whether the others share a burst. If that is over before the next count, it
//! therefore fills an empty server less than it could, rather than risk a herd. Later arrivals make up for that.

use std::num::NonZeroU32;

use fastrand::Rng;

use crate::placement::policy::weighted_choice;
use crate::servers::table::Entry;

pub(crate) fn by_water_filling<'a, K>(
    among: &[Entry<'a, K>],
    listeners: Option<NonZeroU32>,
    rng: &mut Rng,
) -> Option<&'a K> {
    let scale = scale(among).min(listeners.unwrap_or(NonZeroU32::MAX).get().into());
    let entry = |&(server, it): &Entry<'a, K>| {
        let unseen = (scale - 1.0) * f64::from(it.estimate.uncounted());
        (server, it.summary.size + unseen, it.summary.capacity)
    };
    let mut below = Vec::from_iter(among.iter().map(entry));
    // At a scale of 1 next to nothing is poured, so that only the least loaded servers are below the level.
    let poured = (scale - 1.0).max(1e-3);
    loop {
        let add = |(all, capacities), (_, connections, capacity): &_| {
            (all + connections, capacities + capacity)
        };
        let (all, capacities): (f64, f64) = below.iter().fold((poured, 0.0), add);
        let room =
            |&(_, connections, capacity): &(_, f64, f64)| all / capacities * capacity - connections;
        let before = below.len();
        below.retain(|entry| room(entry) >= 0.0);
        if below.len() == before {
            return weighted_choice(below.iter().map(|entry| (entry.0, rng.f64(), room(entry))));
        }
    }
}

/// Draws a server in proportion to how far it is below the mean, for a client that has been sent away for balance.
///
/// As many are sent away as the servers below the mean lack, so these draws fill them without a herd, however old the
/// counts are. Water-filling would allow for arrivals that are not coming, and send many clients back where they were.
pub(crate) fn by_deficit<'a, K>(among: &[Entry<'a, K>], rng: &mut Rng) -> Option<&'a K> {
    let connections: f64 = among.iter().map(|(_, it)| it.summary.size).sum();
    let capacities: f64 = among.iter().map(|(_, it)| it.summary.capacity).sum();
    let level = (connections + 1.0) / capacities;
    let deficits =
        among.iter().map(|(server, it)| (*server, level * it.summary.capacity - it.summary.size));
    let below = deficits.filter(|(_, deficit)| *deficit > 0.0);
    weighted_choice(below.map(|(server, deficit)| (server, rng.f64(), deficit)))
}

/// Estimates how many connections arrive in all for each one of this listener's.
fn scale<K>(among: &[Entry<'_, K>]) -> f64 {
    // The median is not misled by a server that also has clients of its own.
    let mut ratios =
        Vec::from_iter(among.iter().filter_map(|(_, it)| it.estimate.others_per_own()));
    if let middle @ 1.. = ratios.len().saturating_sub(1) / 2 {
        return 1.0 + *ratios.select_nth_unstable_by(middle, f64::total_cmp).1;
    }
    // With too few connections for a median, the scale is capped at one server's worth, which is what arrives at
    // once when a server fails. With more, the many clients that hold one connection each would hardly prefer an
    // empty server.
    let others: f64 = among.iter().map(|(_, it)| f64::from(it.estimate.others())).sum();
    let own: f64 =
        among.iter().map(|(_, it)| f64::from(it.estimate.held() + it.estimate.dialing)).sum();
    1.0 + others / (own + 1.0).max(among.len() as f64)
}

#[cfg(test)]
mod tests;
