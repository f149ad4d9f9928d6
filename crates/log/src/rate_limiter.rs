//! A token bucket that limits how often one place in the code may log.
//!
//! The bucket is kept as a single time, as in the
//! [generic cell rate algorithm](https://en.wikipedia.org/wiki/Generic_cell_rate_algorithm).

use std::mem;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The tokens in a full bucket. Each line takes one.
const BURST: u32 = 20;
/// The time in which the bucket gains one token.
const REFILL_INTERVAL: Duration = Duration::from_secs(1);

/// A token bucket that lets 20 lines through at once, and one a second after that.
#[derive(Debug, Default)]
pub struct RateLimiter(Mutex<Bucket>);

#[derive(Debug, Default)]
struct Bucket {
    /// When the bucket will be full again, or `None` if no token has been taken yet.
    full_at: Option<Instant>,
    /// The lines that have been refused since the last one that was let through.
    left_out: u64,
}

impl RateLimiter {
    /// A limiter whose bucket is full.
    pub const fn new() -> Self {
        Self(Mutex::new(Bucket { full_at: None, left_out: 0 }))
    }

    /// Takes a token if there is one at `now`, and returns the number of lines that were refused before this one.
    pub fn try_acquire(&self, now: Instant) -> Option<u64> {
        // A simulation runs all its hosts in one process, and its time passes much faster than this clock's.
        if cfg!(zklb_sim) {
            return Some(0);
        }
        let Bucket { full_at, left_out } = &mut *self.0.lock();
        let later = full_at.map_or(now, |at| at.max(now)) + REFILL_INTERVAL;
        if later > now + REFILL_INTERVAL * BURST {
            *left_out += 1;
            return None;
        }
        *full_at = Some(later);
        Some(mem::take(left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_a_burst_and_then_a_line_a_second_that_counts_the_rest() {
        let limiter = RateLimiter::new();
        let start = Instant::now();
        let flood = |from: u32| {
            let times = (from..from + 3000).map(|ms| start + Duration::from_millis(1) * ms);
            Vec::from_iter(times.filter_map(|now| limiter.try_acquire(now)))
        };
        assert_eq!(flood(0), [&[0; 20][..], &[980, 999]].concat());
        assert_eq!(flood(60_000), [&[999][..], &[0; 19], &[980, 999]].concat());
    }
}
