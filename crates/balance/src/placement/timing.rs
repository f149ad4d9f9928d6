//! The waits of placement: for a slow answer, before a failover, and for a new server to warm up.

use std::time::Duration;

use fastrand::Rng;

/// How long a client's handshakes take, and the **hedge delays** that follow: how long a round waits for its servers
/// before the search also asks others.
#[derive(Clone, Copy, Debug)]
pub struct HandshakeTimes {
    /// An EWMA in which each handshake has a weight of an eighth.
    average: Duration,
    /// The shortest time that connecting has taken, which is the network's own round trip.
    nearest: Duration,
    /// The shortest time that a handshake has taken.
    quickest: Duration,
    /// How many handshakes have been measured.
    samples: u32,
}

impl Default for HandshakeTimes {
    fn default() -> Self {
        Self {
            average: Duration::from_millis(50),
            nearest: Duration::MAX,
            quickest: Self::MAX,
            samples: 0,
        }
    }
}

impl HandshakeTimes {
    /// A shorter delay would measure the scheduler, and not the server.
    const MIN: Duration = Duration::from_millis(50);
    const MIN_FOR_PROPOSAL: Duration = Duration::from_millis(300);
    const ENOUGH_SAMPLES: u32 = 8;
    const MAX: Duration = Duration::from_secs(1);
    /// The round trip from which servers count as [far](Self::is_far).
    const FAR: Duration = Duration::from_millis(10);

    /// Records the time that a connection took to open.
    pub fn learn_distance(&mut self, connecting: Duration) {
        self.nearest = self.nearest.min(connecting);
    }

    /// Whether the servers are so far that checking the last proposals of a wave costs more time than it is worth.
    ///
    /// In the simulation, 16 processes at a round trip of 100 ms land in 0.27 s unchecked and in 1.2 s checked, for
    /// a spread of 6 against 4. At 2 ms the check takes 0.06 s more, and lowers the spread from 10 to 2.
    pub fn is_far(self) -> bool {
        self.nearest >= Self::FAR
    }

    /// Records the time that a successful handshake took.
    pub fn learn(&mut self, handshake: Duration) {
        self.average = (self.average * 7 + handshake.min(Self::MAX)) / 8;
        self.quickest = self.quickest.min(handshake);
        self.samples = self.samples.saturating_add(1);
    }

    /// A time within which no server can answer. It is a safe fraction of the quickest handshake, which is up to
    /// three round trips and some work. On a busy machine the first few handshakes can all be slow, and true answers
    /// would then seem too quick, so it is zero until enough have been measured.
    pub fn soonest_answer(self) -> Duration {
        if self.samples < Self::ENOUGH_SAMPLES { Duration::ZERO } else { self.quickest / 8 }
    }

    /// The hedge delay for the server that is believed to be the least loaded. It is long enough to sit out a pause
    /// such as a garbage collection, since an avoided server misses all the sessions that arrive meanwhile.
    pub fn proposal_delay(self) -> Duration {
        self.seats_delay().max(Self::MIN_FOR_PROPOSAL)
    }

    /// The hedge delay for a round of seats. It is short, because the seats already granted count as load meanwhile.
    pub fn seats_delay(self) -> Duration {
        (self.average * 4).clamp(Self::MIN, Self::MAX)
    }

    /// The most that a hedge delay may be extended while the process runs this many `searches`. Their answers queue
    /// behind each other on both sides, which is no server's fault.
    pub fn longest_extension(searches: usize) -> Duration {
        Duration::from_millis(20 * searches.saturating_sub(1) as u64).min(Self::MAX * 3)
    }
}

/// The random pause before a failover, if each remaining server can expect `others` sessions of other processes for
/// the same reason. It spreads them to 10,000 a second on each server, so that they do not overflow its backlog.
pub fn failover_jitter(others: u32, rng: &mut Rng) -> Duration {
    (Duration::from_micros(100) * others).min(Duration::from_secs(1)).mul_f64(rng.f64())
}

/// The percentage of its weight that counts for a server of this `age`. It starts at a tenth, so that
/// servers which start moments apart have like shares.
pub fn ramp(age: Duration, slow_start: Duration) -> u8 {
    if age >= slow_start { 100 } else { 10 + (90.0 * age.div_duration_f64(slow_start)) as u8 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_slow_handshakes_do_not_make_true_answers_seem_too_quick() {
        let mut times = HandshakeTimes::default();
        (0..3).for_each(|_| times.learn(Duration::from_millis(80)));
        assert_eq!(times.soonest_answer(), Duration::ZERO);
        (0..5).for_each(|_| times.learn(Duration::from_millis(80)));
        assert_eq!(times.soonest_answer(), Duration::from_millis(10));
    }
}
