//! The limit on the requests that run at once, by which a server sheds excess load.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering};

/// Counts running requests against the limit. With no limit nothing is counted, so that sessions on different cores
/// write to no shared memory.
#[derive(Debug, Default)]
pub(crate) struct RequestLimit {
    /// The limit, or 0 if there is none.
    limit: AtomicU32,
    running: AtomicU32,
}

impl RequestLimit {
    pub(crate) fn set(&self, limit: Option<NonZeroU32>) {
        self.limit.store(limit.map_or(0, u32::from), Ordering::Relaxed);
    }

    /// Counts a request in. Returns `None` if the limit has been reached.
    pub(crate) fn begin(&self) -> Option<Running<'_>> {
        let limit = self.limit.load(Ordering::Relaxed);
        if limit == 0 {
            return Some(Running(None));
        }
        let one_more = |running| (running < limit).then(|| running + 1);
        self.running.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).ok()?;
        Some(Running(Some(&self.running)))
    }
}

/// One request, counted until this is dropped.
pub(crate) struct Running<'a>(Option<&'a AtomicU32>);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.map(|running| running.fetch_sub(1, Ordering::Relaxed));
    }
}
