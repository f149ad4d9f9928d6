//! Where a handler leaves a streamed reply for its connection.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;

use super::failure::Failure;

pub(crate) type Parts = BoxStream<'static, Result<Bytes, Failure>>;

pub(crate) struct StreamSlot {
    /// The client's first credit.
    pub(super) window: u32,
    parts: Mutex<Option<Parts>>,
}

// The slot is only ever filled or emptied in one step.
impl UnwindSafe for StreamSlot {}
impl RefUnwindSafe for StreamSlot {}

impl StreamSlot {
    pub(crate) fn new(window: u32) -> Self {
        Self { window, parts: Mutex::default() }
    }

    pub(super) fn fill(&self, parts: Parts) {
        *self.parts.lock() = Some(parts);
    }

    pub(crate) fn take(&self) -> Option<Parts> {
        self.parts.lock().take()
    }
}

impl fmt::Debug for StreamSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamSlot").finish_non_exhaustive()
    }
}
