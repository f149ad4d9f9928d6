//! Least connections for a **wave**: the many sessions that one process places at once.
//!
//! No session waits for another, so a thousand take the same two round trips as one. Each is proposed to the server
//! that will be the least loaded once the dials before it have landed. So a wave first fills the servers that are
//! behind, and is then split evenly. What differs is each proposal's ceiling. That is settled only when its hello is
//! written, a round trip after the pick, when the process knows which proposals have followed it:
//!
//! | The proposal | Its ceiling | Why |
//! |---|---|---|
//! | Fills a server that is behind. | The highest load. | Other processes see the same gap, which must be filled once. |
//! | Is part of an even split. | None. | An even split is right however many processes make one. |
//! | Is the last to its server, or alone. | That of the [checked pick](super::pick). | The remainders of many splits add up. |
//!
//! If the servers are [far](HandshakeTimes::is_far), the last proposal is not checked either.
//!
//! The refused sessions form a second wave, which is checked against the counts that the refusals carried. Those
//! refused again go round robin. While other processes are landing too, counts change too fast to be of use, so the
//! second wave goes round robin at once. In the simulation that saves 16 processes a fifth of their dials. Never
//! checking the second wave would double their spread at a round trip of 100 ms.

use fastrand::Rng;

use crate::placement::policy;
use crate::placement::roster::Roster;
use crate::placement::timing::HandshakeTimes;
use crate::servers::candidate::Candidate;
use crate::servers::table::Entry;

/// A split that gives one server more than this share rests on its published weight alone, so it is checked like a
/// fill. With a false weight in one record, that server would otherwise take nearly the whole wave.
const LARGEST_SHARE: f64 = 0.95;

/// A proposal's place among those that its process makes to one server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WavePosition {
    /// The number of proposals that the process has made to the server, this one included.
    number: u64,
    /// The load that the server is expected to have when this proposal reaches it.
    load: f64,
    /// The load that one session adds.
    step: f64,
    /// The load up to which the server is being filled. It is infinite for an even split.
    level: f64,
}

/// Chooses the server for a session whose ceilings have been refused `refusals` times. Also returns the ceiling that
/// applies if the session turns out to be alone, and its position in the wave.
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
    // Other processes are landing too if more than one count is rising.
    let is_contended = among.iter().filter(|(_, it)| it.estimate.is_rising()).count() > 1;
    let is_even_split = match refusals {
        0 => {
            let is_plausible =
                it.estimate.is_known() && it.summary.capacity <= LARGEST_SHARE * capacity;
            is_plausible && it.load() >= highest
        }
        1 => is_contended,
        _ => true,
    };
    // An even split is unchecked, so it must not follow counts that other processes are changing under it. The simulation
    // does not show this, but 16 real processes then ended 9 to 44 apart in about a third of their landings.
    if is_even_split && (refusals > 0 || is_contended && it.estimate.dialing > 0) {
        (server, it) = entry(policy::round_robin(among, position, rng)?)?;
    }
    let level = if is_even_split { f64::INFINITY } else { highest };
    let wave_position =
        WavePosition { number: it.proposals + 1, load: it.load(), step: it.summary.step, level };
    Some((server, ceiling, wave_position))
}

impl WavePosition {
    /// The ceiling for a hello to `server` that is written now. `alone` is the ceiling that the pick gave.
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
        // Later proposals may overtake this one, and must not get it refused: a lone process would then land with a
        // spread of 11 instead of 0 in the simulation. The half keeps rounding from deciding.
        let followers = server.proposals.saturating_sub(self.number) as f64 + 0.5;
        alone.max(self.level).max(self.load + followers * self.step)
    }

    /// Whether a later proposal has gone to the same server, which makes this one part of a wave.
    pub(crate) fn is_followed(self, server: &Candidate) -> bool {
        server.proposals > self.number
    }
}

#[cfg(test)]
mod tests;
