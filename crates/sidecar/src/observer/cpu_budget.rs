//! How much processor time a process's observers may spend. A count walks every TCP socket of the machine, closed
//! ones included, so it can take anything from one millisecond to tens of them.

use std::time::{Duration, Instant};

/// This is a token bucket of processor time. Over long, they use one part in this many of a core.
const SUSTAINED: u32 = 20;
/// While the bucket has time saved, they use one part in this many.
const BURST: u32 = 4;
const MAX_SAVED: Duration = Duration::from_millis(500);

pub(crate) struct CpuBudget {
    saved: Duration,
    at: Instant,
}

impl CpuBudget {
    pub(crate) fn new(now: Instant) -> Self {
        Self { saved: MAX_SAVED, at: now }
    }

    /// Returns the least pause before the next count.
    pub(crate) fn spend(&mut self, cost: Duration, now: Instant) -> Duration {
        let earned = (now - self.at) / SUSTAINED;
        self.saved = (self.saved + earned).min(MAX_SAVED).saturating_sub(cost);
        self.at = now;
        // The pause lasts until the bucket can pay for another count of the same cost.
        (cost.saturating_sub(self.saved) * SUSTAINED).max(cost * BURST).saturating_sub(cost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_followed_closely_and_lasting_churn_costs_a_twentieth() {
        let start = Instant::now();
        let cost = Duration::from_millis(10);
        let mut budget = CpuBudget::new(start);
        let mut now = start;
        let mut counts = Vec::new();
        while now < start + Duration::from_secs(200) {
            counts.push(now - start);
            now += cost + budget.spend(cost, now + cost);
        }
        assert_eq!(counts[50], Duration::from_secs(2));
        assert!((800..=1060).contains(&counts.len()), "{}", counts.len());
    }
}
