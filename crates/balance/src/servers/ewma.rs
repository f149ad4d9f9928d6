//! An exponentially weighted moving average (EWMA) of round trips. It decays with time, not with the number of
//! samples: a sample loses half its weight every 3 s.

use std::time::{Duration, Instant};

const HALF_LIFE: Duration = Duration::from_secs(3);
/// With no sample for this long, the average is dropped as out of date.
const FORGET_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ewma {
    seconds: f64,
    /// The sum of the samples' decayed weights.
    weight: f64,
    sampled_at: Option<Instant>,
}

impl Ewma {
    pub(crate) fn learn(&mut self, sample: Duration, now: Instant) {
        let age = now - self.sampled_at.replace(now).unwrap_or(now);
        self.weight = self.weight * (-age.div_duration_f64(HALF_LIFE)).exp2() + 1.0;
        self.seconds += (sample.as_secs_f64() - self.seconds) / self.weight;
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        if self.sampled_at.is_some_and(|at| now >= at + FORGET_AFTER) {
            *self = Self::default();
        }
    }

    pub(crate) fn sampled_at(&self) -> Option<Instant> {
        self.sampled_at
    }

    pub(crate) fn seconds(&self) -> Option<f64> {
        (self.weight > 0.0).then_some(self.seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_samples_fade_however_many_there_were() {
        let mut mean = Ewma::default();
        let now = Instant::now();
        mean.learn(Duration::from_secs(4), now);
        mean.learn(Duration::from_secs(1), now + HALF_LIFE);
        assert_eq!(mean.seconds(), Some(2.0));

        (0..1000).for_each(|_| mean.learn(Duration::from_secs(4), now + HALF_LIFE));
        mean.learn(Duration::from_secs(1), now + HALF_LIFE * 19);
        assert!(mean.seconds().unwrap() < 1.02);
        mean.expire(now + HALF_LIFE * 19 + FORGET_AFTER);
        assert_eq!(mean.seconds(), None);
    }
}
