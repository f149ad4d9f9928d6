//! Least connections for many sessions of one process at once.
//!
//! No session waits for another. Each is proposed to the server that will be the least loaded once the dials
//! before it have landed, so a crowd first fills the servers that are behind and is then dealt out evenly. What
//! differs is how each is checked, and that is settled only when its hello is written, a round trip later:
//!
//! - A **fill** rests on counts that other processes act on too. It is admitted up to the highest load.
//! - A **deal** is right however many processes do the same, so it has no ceiling.
//! - The **last** proposal to each server may be the remainder of a deal, or a session on its own. It keeps the
//!   ceiling of the checked pick. But if the servers are far, a remainder is dealt like the rest.
//!
//! Those refused form a second wave, all of which is checked, and then a third, which is a deal. While other
//! processes are landing too, counts mostly tell whose turn on a processor it has been. Then the second wave is
//! left out, and deals go to each server in turn.

use fastrand::Rng;

use crate::placement::policy;
use crate::placement::roster::Roster;
use crate::placement::timing::HandshakeTimes;
use crate::servers::candidate::Candidate;
use crate::servers::table::Entry;

/// A deal in which one server has more than this share rests on its weight alone, which may be a lie.
const LARGEST_SHARE: f64 = 0.95;

/// A proposal's place among those that its process makes to one server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WavePosition {
    /// The server's count of proposals, this one included.
    number: u64,
    /// The load at which the server was expected to be when it gets this one, and what one session adds to it.
    load: f64,
    step: f64,
    /// The load up to which the server was being filled. Infinite for a deal.
    level: f64,
}

/// The server for a session whose ceilings have had so many `refusals`, its ceiling if it stays alone, and its wave_position.
pub(crate) fn propose<'a, K: PartialEq>(
    among: &[Entry<'a, K>],
    refusals: u8,
    position: &mut Option<f64>,
    rng: &mut Rng,
) -> Option<(&'a K, f64, WavePosition)> {
    let entry = |server| among.iter().copied().find(|(other, _)| *other == server);
    let (least_loaded, ceiling) = policy::least_loaded(among, rng)?;
    let (mut server, mut it) = entry(least_loaded)?;

    let highest = among.iter().map(|(_, it)| it.summary.settled_load).fold(0.0, f64::max);
    let capacity: f64 = among.iter().map(|(_, it)| it.summary.capacity).sum();
    let is_contended = among.iter().filter(|(_, it)| it.estimate.is_rising()).count() > 1;
    let is_deal = match refusals {
        0 => {
            let is_believable =
                it.estimate.is_known() && it.summary.capacity <= LARGEST_SHARE * capacity;
            is_believable && it.load() >= highest
        }
        1 => is_contended,
        _ => true,
    };
    if is_deal && (refusals > 0 || is_contended && it.estimate.dialing > 0) {
        (server, it) = entry(policy::take_turn(among, position, rng)?)?;
    }
    let level = if is_deal { f64::INFINITY } else { highest };
    let wave_position =
        WavePosition { number: it.proposals + 1, load: it.load(), step: it.summary.step, level };
    Some((server, ceiling, wave_position))
}

impl WavePosition {
    /// The ceiling for a hello to `server` that is written now, and was proposed with the ceiling `alone`.
    pub fn ceiling<K: Ord + Clone>(
        self,
        alone: f64,
        server: &K,
        roster: &Roster<K>,
        times: HandshakeTimes,
    ) -> f64 {
        let is_in_wave =
            |it: &&Candidate| self.is_followed(it) || it.estimate.dialing > 1 && times.is_far();
        let Some(server) = roster.get(server).filter(is_in_wave) else { return alone };
        // Those that follow may overtake it. The half keeps rounding from deciding.
        let followers = server.proposals.saturating_sub(self.number) as f64 + 0.5;
        alone.max(self.level).max(self.load + followers * self.step)
    }

    /// Whether it is part of a wave.
    pub(crate) fn is_followed(self, server: &Candidate) -> bool {
        server.proposals > self.number
    }
}

#[cfg(test)]
mod tests;
