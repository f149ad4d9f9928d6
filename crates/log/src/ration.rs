//! How many lines one place may log. The time is passed in.

use std::mem;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const BURST: u32 = 20;
const GAP: Duration = Duration::from_secs(1);

/// The rate limit of one place in the code.
#[derive(Debug, Default)]
pub struct Ration(Mutex<Account>);

#[derive(Debug, Default)]
struct Account {
    /// Each line costs one gap.
    paid_off_at: Option<Instant>,
    left_out: u64,
}

impl Ration {
    /// One from which nothing has been drawn.
    pub const fn new() -> Self {
        Self(Mutex::new(Account { paid_off_at: None, left_out: 0 }))
    }

    /// If a line may be logged now, the number that were left out before it.
    pub fn draw(&self, now: Instant) -> Option<u64> {
        // A simulation has all its hosts in one process, and is far ahead of this clock.
        if cfg!(zklb_sim) {
            return Some(0);
        }
        let Account { paid_off_at, left_out } = &mut *self.0.lock();
        let later = paid_off_at.map_or(now, |at| at.max(now)) + GAP;
        if later > now + GAP * BURST {
            *left_out += 1;
            return None;
        }
        *paid_off_at = Some(later);
        Some(mem::take(left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_a_burst_and_then_a_line_a_second_that_counts_the_rest() {
        let ration = Ration::new();
        let start = Instant::now();
        let flood = |from: u32| {
            let times = (from..from + 3000).map(|ms| start + Duration::from_millis(1) * ms);
            Vec::from_iter(times.filter_map(|now| ration.draw(now)))
        };
        assert_eq!(flood(0), [&[0; 20][..], &[980, 999]].concat());
        assert_eq!(flood(60_000), [&[999][..], &[0; 19], &[980, 999]].concat());
    }
}
