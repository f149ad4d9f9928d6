//! The clock of a slow start. It counts the time for which a program has been in service since it last came up.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WarmUp {
    /// How long the slow start lasts.
    length: Duration,
    /// The time in service before `running_since`.
    earlier: Duration,
    running_since: Option<Instant>,
}

impl WarmUp {
    /// A clock that stands at `age`.
    pub(super) fn new(length: Duration, age: Duration) -> Self {
        Self { length, earlier: age, running_since: None }
    }

    pub(crate) fn age(&self, now: Instant) -> Duration {
        self.earlier.saturating_add(self.running_since.map_or(Duration::ZERO, |since| now - since))
    }

    /// The percentage of the server's weight that counts.
    pub(super) fn ramp(&self, now: Instant) -> u8 {
        zklb_balance::ramp(self.age(now), self.length)
    }

    pub(super) fn set_running(&mut self, is_running: bool, now: Instant) {
        self.earlier = self.age(now);
        self.running_since = is_running.then_some(now);
    }

    pub(super) fn begin_again(&mut self) {
        *self = Self::new(self.length, Duration::ZERO);
    }
}
