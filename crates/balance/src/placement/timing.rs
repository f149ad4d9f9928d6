//! How long to wait: for a slow answer, before joining a crowd, and for a new server to warm up.

use std::time::Duration;

use fastrand::Rng;

/// How long to wait for a server's answer before also asking others: a few handshakes' time.
#[derive(Clone, Copy, Debug)]
pub struct HandshakeTimes {
    handshake: Duration,
    /// The shortest time that connecting has taken, which is the network's own round trip.
    nearest: Duration,
    /// The shortest time that a handshake has taken.
    quickest: Duration,
}

impl Default for HandshakeTimes {
    fn default() -> Self {
        Self { handshake: Duration::from_millis(50), nearest: Duration::MAX, quickest: Self::MAX }
    }
}

impl HandshakeTimes {
    /// Under this, a late answer says more about a scheduler than about the server.
    const MIN: Duration = Duration::from_millis(50);
    const MIN_FOR_PROPOSAL: Duration = Duration::from_millis(300);
    const MAX: Duration = Duration::from_secs(1);
    const FAR: Duration = Duration::from_millis(10);

    /// Takes in the time that a connection took to open.
    pub fn learn_distance(&mut self, connecting: Duration) {
        self.nearest = self.nearest.min(connecting);
    }

    /// Whether another round of dials would cost more time than a session or two of evenness is worth.
    pub fn is_far(self) -> bool {
        self.nearest >= Self::FAR
    }

    /// Takes in the time that a successful handshake took.
    pub fn learn(&mut self, handshake: Duration) {
        self.handshake = (self.handshake * 7 + handshake.min(Self::MAX)) / 8;
        self.quickest = self.quickest.min(handshake);
    }

    /// A time within which no server can answer. A handshake is up to three round trips, and some work.
    pub fn soonest_answer(self) -> Duration {
        self.quickest / 8
    }

    /// The wait for the server that is believed to be the least loaded. Passing it over costs
    /// evenness, so a mere hiccup is sat out.
    pub fn proposal_delay(self) -> Duration {
        self.seats_delay().max(Self::MIN_FOR_PROPOSAL)
    }

    /// The wait for a round of seats, while those that have come count against their servers.
    pub fn seats_delay(self) -> Duration {
        (self.handshake * 4).clamp(Self::MIN, Self::MAX)
    }

    /// By how much either may be stretched while the process runs so many `searches`. Their answers queue up
    /// behind each other, on both sides, which is no server's fault.
    pub fn longest_extension(searches: usize) -> Duration {
        Duration::from_millis(20 * searches.saturating_sub(1) as u64).min(Self::MAX * 3)
    }
}

/// The pause before a session replaces a server that it has lost, if each of the remaining servers can expect
/// `others` sessions of other processes for the same reason. It spreads them to 10,000 a second on each.
pub fn failover_jitter(others: u32, rng: &mut Rng) -> Duration {
    (Duration::from_micros(100) * others).min(Duration::from_secs(1)).mul_f64(rng.f64())
}

/// The percentage of its weight that counts for a server of this `age`. It starts at a tenth, so that
/// servers which start moments apart have like shares.
pub fn ramp(age: Duration, slow_start: Duration) -> u8 {
    if age >= slow_start { 100 } else { 10 + (90.0 * age.div_duration_f64(slow_start)) as u8 }
}
