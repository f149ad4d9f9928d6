//! Least connections among plain servers, which have no handshake to check a pick.
//!
//! Their counts are old, and other clients act on the same ones. A client that holds a quarter of the
//! connections can expect three arrivals elsewhere for each of its own, so it stands for a **crowd** of
//! four. It weighs what it has added since the counts fourfold, pours the crowd's next arrivals over
//! the servers like water, and draws a server in proportion to its room below that level. The crowd is
//! never more than the clients that there are, so a lone one always takes the least loaded.

use std::num::NonZeroU32;

use fastrand::Rng;

use crate::placement::policy::race;
use crate::servers::table::Entry;

pub(crate) fn by_water_filling<'a, K>(
    among: &[Entry<'a, K>],
    clients: Option<NonZeroU32>,
    rng: &mut Rng,
) -> Option<&'a K> {
    let crowd = crowd(among).min(clients.unwrap_or(NonZeroU32::MAX).get().into());
    let basin = |&(server, it): &Entry<'a, K>| {
        let unseen = (crowd - 1.0) * f64::from(it.estimate.uncounted());
        (server, f64::from(it.connections()) + unseen, it.summary.capacity)
    };
    let mut below = Vec::from_iter(among.iter().map(basin));
    // A lone client's one arrival is not shared out, or a fuller server could draw it.
    let poured = (crowd - 1.0).max(1e-3);
    loop {
        let add =
            |(all, width), (_, connections, capacity): &_| (all + connections, width + capacity);
        let (all, width): (f64, f64) = below.iter().fold((poured, 0.0), add);
        let room =
            |&(_, connections, capacity): &(_, f64, f64)| all / width * capacity - connections;
        let before = below.len();
        below.retain(|basin| room(basin) >= 0.0);
        if below.len() == before {
            return race(below.iter().map(|basin| (basin.0, rng.f64(), room(basin))));
        }
    }
}

fn crowd<K>(among: &[Entry<'_, K>]) -> f64 {
    // The median is not misled by a server that also has clients of its own.
    let mut ratios =
        Vec::from_iter(among.iter().filter_map(|(_, it)| it.estimate.others_per_own()));
    if let middle @ 1.. = ratios.len().saturating_sub(1) / 2 {
        return 1.0 + *ratios.select_nth_unstable_by(middle, f64::total_cmp).1;
    }
    // At most a server's worth, which is what arrives at once when one fails. With more, the many clients
    // that hold one connection each would hardly prefer an empty server.
    let others: f64 = among.iter().map(|(_, it)| f64::from(it.estimate.others())).sum();
    let own: f64 =
        among.iter().map(|(_, it)| f64::from(it.estimate.held() + it.estimate.dialing)).sum();
    1.0 + others / (own + 1.0).max(among.len() as f64)
}

#[cfg(test)]
mod tests;
