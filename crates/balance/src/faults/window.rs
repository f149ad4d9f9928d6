//! A sliding-window counter in constant space: a ring of buckets, each a tenth of the window.

use std::time::{Duration, Instant};

const BUCKETS: usize = 10;

/// A number of events, and how many of them are marked. A breaker marks failures, and a budget marks retries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sum {
    pub(crate) all: u64,
    pub(crate) marked: u64,
}

impl Sum {
    fn plus(self, other: Self) -> Self {
        Self { all: self.all + other.all, marked: self.marked + other.marked }
    }
}

/// An event is forgotten after between nine and ten tenths of the window's length.
#[derive(Debug, Default)]
pub(crate) struct Window {
    /// The newest bucket is first.
    buckets: [Sum; BUCKETS],
    newest_began: Option<Instant>,
}

impl Window {
    /// Adds `new`, and returns the sum over the last `length`.
    pub(crate) fn add(&mut self, new: Sum, length: Duration, now: Instant) -> Sum {
        let width = length / BUCKETS as u32;
        let began = self.newest_began.get_or_insert(now);
        if now >= *began + length {
            self.buckets = Default::default();
            *began = now;
        }
        while now >= *began + width && !width.is_zero() {
            self.buckets.rotate_right(1);
            self.buckets[0] = Sum::default();
            *began += width;
        }
        self.buckets[0] = self.buckets[0].plus(new);
        self.buckets.into_iter().fold(Sum::default(), Sum::plus)
    }
}
