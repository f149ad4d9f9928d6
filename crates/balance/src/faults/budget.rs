//! A retry budget: retries are limited to a share of recent requests, so that they cannot multiply the load on
//! servers that are already failing.

use std::time::{Duration, Instant};

use crate::faults::window::{Sum, Window};

const WINDOW: Duration = Duration::from_secs(10);

/// How many retries a [`Budget`] allows, over the last ten seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BudgetRules {
    /// Retries per request.
    pub share: f64,
    /// Retries per second that are allowed in addition, so that a quiet client can retry too.
    pub floor: u32,
}

impl Default for BudgetRules {
    fn default() -> Self {
        Self { share: 0.2, floor: 10 }
    }
}

/// The recent requests and retries of one client.
#[derive(Debug, Default)]
pub struct Budget(Window);

impl Budget {
    /// Records that `requests` have been sent for the first time.
    pub fn earn(&mut self, requests: u32, now: Instant) {
        self.0.add(Sum { all: requests.into(), marked: 0 }, WINDOW, now);
    }

    /// Returns whether one more retry is allowed, and counts it if so.
    pub fn spend(&mut self, BudgetRules { share, floor }: BudgetRules, now: Instant) -> bool {
        let Sum { all: requests, marked: retries } = self.0.add(Sum::default(), WINDOW, now);
        let allowed = (requests as f64 * share) as u64 + u64::from(floor) * WINDOW.as_secs();
        self.0.add(Sum { all: 0, marked: (retries < allowed).into() }, WINDOW, now);
        retries < allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_get_a_fifth_of_the_traffic_and_the_floor_and_savings_lapse() {
        let mut budget = Budget::default();
        let mut now = Instant::now();
        let spend_all = |budget: &mut Budget, now| {
            (0..).take_while(|_| budget.spend(BudgetRules::default(), now)).count()
        };
        let mut retries = 0;
        for _ in 0..600 {
            budget.earn(100, now);
            retries += spend_all(&mut budget, now);
            now += WINDOW / 100;
        }
        assert_eq!(retries, 60_000 / 5 + 60 * 10);

        budget.earn(1_000_000, now);
        assert_eq!(spend_all(&mut budget, now + WINDOW), 100);
    }
}
