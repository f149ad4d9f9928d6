//! The first bytes of a stream, which may follow its hello at once and so save the client a round trip.
//!
//! They must reach one program at most. So they are out to one forwarder at a time, and go to another only once that
//! one is known to have passed none of them on. If that cannot be known, the search fails.

use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::Instant;

/// What a relay's client has sent while its stream has no server.
#[derive(Debug, Default)]
pub struct EarlyData {
    bytes: SetOnce<Bytes>,
    sent_at: Mutex<Option<Instant>>,
    /// Set once the search has several dials under way, any of which may be the one that it keeps.
    is_withheld: AtomicBool,
}

impl EarlyData {
    /// The most bytes that are worth offering. They fit in the first flight of a new connection.
    pub const LIMIT: usize = 8 * 1024;

    /// Lets the search send `bytes`. Only the first call has an effect.
    pub fn offer(&self, bytes: Bytes) {
        let _ = self.bytes.set(bytes);
    }

    /// The bytes that have been offered.
    pub fn bytes(&self) -> Bytes {
        self.bytes.get().cloned().unwrap_or_default()
    }

    /// When they went to the stream's server. After a search that has failed, it says that a program may have them.
    pub fn sent_at(&self) -> Option<std::time::Instant> {
        self.sent_at.lock().map(Into::into)
    }

    pub(super) fn is_out(&self) -> bool {
        self.sent_at().is_some()
    }

    /// Waits for the bytes, and marks them as sent if they still `may_go`.
    pub(super) async fn take(&self, may_go: impl FnOnce() -> bool) -> Option<Bytes> {
        let bytes = self.bytes.wait().await;
        let goes = !self.is_withheld.load(Ordering::Relaxed) && !self.is_out() && may_go();
        goes.then(|| {
            *self.sent_at.lock() = Some(Instant::now());
            bytes.clone()
        })
    }

    /// Takes in that the forwarder has passed none of the bytes on, and never will.
    pub(super) fn take_back(&self) {
        *self.sent_at.lock() = None;
    }

    pub(super) fn withhold(&self) {
        self.is_withheld.store(true, Ordering::Relaxed);
    }
}
