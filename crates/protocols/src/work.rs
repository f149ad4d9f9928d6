//! Measuring how much work a connection gives its server.
//!
//! The measure is busy time, which is the number of requests in flight on average. It rises with a heavy client and
//! with a slow server alike. Where requests cannot be seen, bytes are counted instead.

use std::iter::Sum;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{StreamProtocol, has_lossless_moves};

/// A call that lasts longer than this is taken to have waited, as a watch or a long poll does, and not to have worked.
const LONGEST_CALL: Duration = Duration::from_secs(10);
/// The time constants of the two moving averages, in seconds.
const LASTING: f64 = 10.0;
const RECENT: f64 = 3.0;
/// The sums decay in steps of at least this many seconds, so that a request seldom costs an exponential.
const DECAY_STEP: f64 = 0.1;
/// A connection is taken to be this many seconds old at least, so that its first request is no flood.
const SHORTEST_LIFE: f64 = 0.5;
/// With fewer recent requests than this, failures are too few to judge a server by.
const FEWEST_REQUESTS: f64 = 4.0;
/// Few requests that keep a server less busy than this are as good as none.
const SILENT_UNDER: f64 = 0.1;

/// What a figure of work counts. Only figures of the same unit can be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkUnit {
    /// Requests in flight, on average.
    Busy,
    /// Bytes a second, in both directions.
    Bytes,
    /// Whatever the program itself reports.
    Reported,
}

impl WorkUnit {
    /// What can be measured of a stream that speaks `protocol`.
    pub fn of(protocol: Option<StreamProtocol>) -> Self {
        if protocol.is_some_and(has_lossless_moves) { Self::Busy } else { Self::Bytes }
    }

    /// Its name in records and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Busy => "busy",
            Self::Bytes => "bytes",
            Self::Reported => "reported",
        }
    }

    /// Servers that do less than this on average are idle, and their figures are mostly noise.
    pub fn floor(self) -> f64 {
        match self {
            Self::Busy | Self::Reported => 0.005,
            Self::Bytes => 4096.0,
        }
    }
}

/// The requests that a connection has had answered since they were last taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Requests {
    busy_us: u32,
    count: u32,
    /// Those whose time says nothing of the work that they stand for.
    failed: u32,
}

impl Requests {
    /// Counts a call that `took` so long.
    pub fn note_call(&mut self, took: Duration, has_failed: bool) {
        self.note_answer();
        self.note_busy(took);
        if has_failed && took <= LONGEST_CALL {
            self.note_failure();
        }
    }

    pub(crate) fn note_busy(&mut self, time: Duration) {
        match time > LONGEST_CALL {
            true => self.note_failure(),
            false => self.busy_us = self.busy_us.saturating_add(time.as_micros() as u32),
        }
    }

    pub(crate) fn note_answer(&mut self) {
        self.count = self.count.saturating_add(1);
    }

    pub(crate) fn note_failure(&mut self) {
        self.failed = self.failed.saturating_add(1);
    }
}

/// The work of one connection or of several, in some [`WorkUnit`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Rates {
    /// The average over about 10 s, or over the connection's life if that is shorter.
    pub lasting: f64,
    /// The average over about 3 s.
    pub recent: f64,
    /// How many requests have been answered in that time.
    requests: f64,
    failures: f64,
}

impl Rates {
    /// Work that does not vary, and of which no requests are known.
    pub fn steady(rate: f64) -> Self {
        Self { lasting: rate, recent: rate, ..Self::default() }
    }

    /// The rates of a gauge that has had `value` for the `elapsed` time since these.
    pub fn follow(self, value: f64, elapsed: Duration) -> Self {
        let approach = |from: f64, constant: f64| {
            value + (from - value) * (-elapsed.as_secs_f64() / constant).exp()
        };
        Self {
            lasting: approach(self.lasting, LASTING),
            recent: approach(self.recent, RECENT),
            ..self
        }
    }

    /// The factor by which the work would be higher if the requests that fail were served. `None` if most fail, since
    /// such a server only seems idle.
    pub fn allowance_for_failures(self) -> Option<f64> {
        match self.failures / self.requests {
            _ if self.requests < FEWEST_REQUESTS => Some(1.0),
            failing @ ..0.5 => Some((1.0 - failing).recip()),
            _ => None,
        }
    }

    /// Whether next to no busy time has been counted of late. Connections may then be idle, but their server may as well
    /// hang, since a request counts only once it has been answered.
    pub fn is_silent(self) -> bool {
        self.requests < FEWEST_REQUESTS && self.recent < SILENT_UNDER
    }

    /// Whether these could have been measured, which is in doubt if they have come from another process.
    pub fn is_sound(self) -> bool {
        [self.lasting, self.recent, self.requests, self.failures]
            .iter()
            .all(|it| (0.0..1e15).contains(it))
    }

    fn scaled(self, lasting: f64, recent: f64) -> Self {
        Self {
            lasting: self.lasting * lasting,
            recent: self.recent * recent,
            requests: self.requests * recent,
            failures: self.failures * recent,
        }
    }
}

impl Sum for Rates {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |all, part| Self {
            lasting: all.lasting + part.lasting,
            recent: all.recent + part.recent,
            requests: all.requests + part.requests,
            failures: all.failures + part.failures,
        })
    }
}

/// Moving averages of one connection's work. Its clock is the connection's age, and it needs no timer.
///
/// They are averages over the connection's own life. So the work of one that has just moved here shows within a second
/// or two, just as it has gone from its old server's sum.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    /// Decayed sums, which are not rates yet.
    sums: Rates,
    /// The age in seconds to which they have been decayed.
    decayed_to: f64,
}

impl Meter {
    /// Counts requests toward [`WorkUnit::Busy`].
    pub fn add_requests(&mut self, Requests { busy_us, count, failed }: Requests, age: Duration) {
        self.add(f64::from(busy_us) / 1e6, age);
        self.sums.requests += f64::from(count);
        self.sums.failures += f64::from(failed);
    }

    /// Counts seconds of busy time, or bytes.
    pub fn add(&mut self, amount: f64, age: Duration) {
        let age = age.as_secs_f64();
        if age >= self.decayed_to + DECAY_STEP {
            *self = Self { sums: self.sums_at(age), decayed_to: age };
        }
        self.sums.lasting += amount;
        self.sums.recent += amount;
    }

    /// The averages at this `age`.
    pub fn rates(&self, age: Duration) -> Rates {
        let age = age.as_secs_f64();
        let sums = self.sums_at(age);
        let span = |constant: f64| constant * -(-age.max(SHORTEST_LIFE) / constant).exp_m1();
        Rates { lasting: sums.lasting / span(LASTING), recent: sums.recent / span(RECENT), ..sums }
    }

    fn sums_at(&self, age: f64) -> Rates {
        let decay = |constant: f64| (-(age - self.decayed_to).max(0.0) / constant).exp();
        self.sums.scaled(decay(LASTING), decay(RECENT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(milliseconds: u64) -> Duration {
        Duration::from_millis(milliseconds)
    }

    /// Plays a call of `took` every 10 ms in this range of ages, of which one in `fails_every` fails.
    fn play(meter: &mut Meter, ages: std::ops::Range<u64>, took: Duration, fails_every: u64) {
        for age in ages.step_by(10) {
            let mut requests = Requests::default();
            requests.note_call(took, (age / 10 + 1) % fails_every == 0);
            meter.add_requests(requests, ms(age));
        }
    }

    fn assert_near(actual: f64, expected: f64) {
        assert!((actual - expected).abs() < 0.03 * expected, "{actual} is not {expected}");
    }

    #[test]
    fn a_new_connection_shows_its_work_at_once_and_a_lull_shows_in_the_recent_figure_first() {
        let mut meter = Meter::default();
        play(&mut meter, 0..1000, ms(5), u64::MAX);
        assert_near(meter.rates(ms(1000)).lasting, 0.5);
        play(&mut meter, 1000..200_000, ms(5), u64::MAX);
        assert_near(meter.rates(ms(200_000)).lasting, 0.5);
        assert_near(meter.rates(ms(200_000)).recent, 0.5);

        let later = meter.rates(ms(206_000));
        assert_near(later.lasting, 0.274);
        assert_near(later.recent, 0.067);
    }

    #[test]
    fn failures_count_as_the_other_requests_do_until_they_are_the_most() {
        let allowance = |took, fails_every| {
            let mut meter = Meter::default();
            play(&mut meter, 0..10_000, took, fails_every);
            meter.rates(ms(10_000)).allowance_for_failures()
        };
        assert_eq!(allowance(ms(5), u64::MAX), Some(1.0));
        assert_near(allowance(ms(5), 5).unwrap(), 1.25);
        assert_eq!(allowance(ms(0), 1), None);
        assert_eq!(allowance(ms(30_000), u64::MAX), None);
        assert_eq!(Rates::default().allowance_for_failures(), Some(1.0));
    }
}
