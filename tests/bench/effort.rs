//! How many rounds, and how long.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

static QUICK: AtomicBool = AtomicBool::new(false);

pub fn set_quick(quick: bool) {
    QUICK.store(quick, Ordering::Relaxed);
}

/// Chooses the first value in a full run, and the second under `--quick`.
pub fn effort<T>(full: T, quick: T) -> T {
    if QUICK.load(Ordering::Relaxed) { quick } else { full }
}

/// The numbers of the rounds to run. Under `--quick` there are a fifth as many.
pub fn rounds(full: u32) -> Range<u32> {
    0..effort(full, full.div_ceil(5))
}
