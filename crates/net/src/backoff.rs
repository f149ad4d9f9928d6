//! Exponential backoff with jitter.

use std::time::Duration;

/// The pauses between tries. Each is twice the one before, up to a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
}

/// From 25 ms to 1 s, which suits a dial or a call to ZooKeeper.
impl Default for Backoff {
    fn default() -> Self {
        Self::new(Duration::from_millis(25), Duration::from_secs(1))
    }
}

impl Backoff {
    /// Pauses that begin at `first` and stop growing at `longest`, both before jitter.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, failures: 0 }
    }

    /// The pause after `failures` earlier failures, without jitter.
    pub fn nth(&self, failures: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(failures)).min(self.longest)
    }

    /// Counts a failure, and returns its pause without jitter.
    pub fn next_exact(&mut self) -> Duration {
        let pause = self.nth(self.failures);
        self.failures = self.failures.saturating_add(1);
        pause
    }

    /// Counts a failure, and returns its pause. That is stretched at random by up to as much again, so that
    /// processes which failed together do not try again together.
    pub fn next_pause(&mut self) -> Duration {
        self.next_exact().mul_f64(1.0 + fastrand::f64())
    }

    /// Starts again from the first pause, as after a success.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_limit_and_start_over_after_a_success() {
        let mut backoff = Backoff::default();
        for millis in [25, 50, 100, 200, 400, 800, 1000, 1000] {
            let least = Duration::from_millis(millis);
            assert!((least..=2 * least).contains(&backoff.next_pause()));
        }
        assert_eq!(backoff.nth(u32::MAX), Duration::from_secs(1));
        backoff.reset();
        assert_eq!(backoff.next_exact(), Duration::from_millis(25));
    }
}
