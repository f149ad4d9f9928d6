//! The line in which a process's searches wait, so that few run at once.

use std::pin::pin;
use std::sync::Arc;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use zklb_balance::turn_limit;

use crate::discovery::roster::SharedRoster;

/// Every seat in flight blurs the counts that the other searches compare.
const SEARCHES_AT_ONCE: u32 = 2;
/// With a lone server nothing is compared, and the limit only spares it a flood of handshakes.
const LONE_SEARCHES_AT_ONCE: u32 = 8;

pub(super) struct SearchQueue {
    permits: Semaphore,
    /// Cloned by each search that waits for its turn, and so counts them.
    waiting: Arc<()>,
}

/// The right to run one search.
pub(super) struct Turn<'a> {
    queue: &'a SearchQueue,
    permit: Option<SemaphorePermit<'a>>,
}

impl SearchQueue {
    pub(super) fn new() -> Self {
        Self { permits: Semaphore::new(LONE_SEARCHES_AT_ONCE as usize), waiting: Arc::default() }
    }

    /// Plain servers give no seats, so dials to them need not wait for each other.
    pub(super) async fn turn(&self, roster: &SharedRoster) -> Turn<'_> {
        let permits = match roster.lock() {
            roster if roster.is_all_plain() => return Turn { queue: self, permit: None },
            roster if roster.sessions().take(2).count() == 1 => 1,
            _ => LONE_SEARCHES_AT_ONCE / SEARCHES_AT_ONCE,
        };
        let _waiting = self.waiting.clone();
        Turn { queue: self, permit: self.permits.acquire_many(permits).await.ok() }
    }
}

impl Turn<'_> {
    /// Runs `search`, and lets the next one begin if it is slow.
    pub(super) async fn run<T>(self, search: impl Future<Output = T>) -> T {
        let (mut search, limit) =
            (pin!(search), turn_limit(Arc::strong_count(&self.queue.waiting)));
        if self.permit.is_some()
            && let Ok(outcome) = timeout(limit, &mut search).await
        {
            return outcome;
        }
        drop(self);
        search.await
    }
}
