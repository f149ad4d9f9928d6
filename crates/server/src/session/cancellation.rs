//! Which of a session's requests nobody waits for any more.
//!
//! Requests share this list, because a token for each would cost every request an allocation, and hardly any is ever
//! cancelled.

use std::panic::{RefUnwindSafe, UnwindSafe};

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Debug, Default)]
pub(crate) struct Cancellations {
    cancelled: Mutex<Requests>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct Requests {
    all: bool,
    /// The cancelled requests. Only unanswered ones are kept, which bounds the list.
    ids: Vec<u64>,
}

// No handler's code runs under the lock, so no panic can leave it half changed.
impl UnwindSafe for Cancellations {}
impl RefUnwindSafe for Cancellations {}

impl Cancellations {
    pub(super) fn cancel(&self, id: u64) {
        let ids = &mut self.cancelled.lock().ids;
        if !ids.contains(&id) {
            ids.push(id);
            self.changed.notify_waiters();
        }
    }

    pub(super) fn cancel_all(&self) {
        self.cancelled.lock().all = true;
        self.changed.notify_waiters();
    }

    /// Forgets a request that has been answered.
    pub(super) fn forget(&self, id: u64) {
        self.cancelled.lock().ids.retain(|other| *other != id);
    }

    /// Waits until the request is cancelled.
    pub(super) async fn wait_for(&self, id: u64) {
        loop {
            let changed = self.changed.notified();
            if self.has(id) {
                return;
            }
            changed.await;
        }
    }

    fn has(&self, id: u64) -> bool {
        let cancelled = self.cancelled.lock();
        cancelled.all || cancelled.ids.contains(&id)
    }
}
