//! How many rounds, and how long.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

static QUICK: AtomicBool = AtomicBool::new(false);

pub fn set_quick(quick: bool) {
    QUICK.store(quick, Ordering::Relaxed);
}

/// The first, or under `--quick` the second.
pub fn effort<T>(full: T, quick: T) -> T {
    if QUICK.load(Ordering::Relaxed) { quick } else { full }
}

/// So many, or under `--quick` a fifth of them.
pub fn rounds(full: u32) -> Range<u32> {
    0..effort(full, full.div_ceil(5))
}
