//! How many handlers are running, so that a server can shed what is too much.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering};

/// The cap on requests. With none nothing is counted, and so sessions on different cores share no write.
#[derive(Debug, Default)]
pub(crate) struct RequestLimit {
    /// 0 for none.
    limit: AtomicU32,
    running: AtomicU32,
}

impl RequestLimit {
    pub(crate) fn set(&self, limit: Option<NonZeroU32>) {
        self.limit.store(limit.map_or(0, u32::from), Ordering::Relaxed);
    }

    /// `None` at the limit.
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
