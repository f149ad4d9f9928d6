//! The budget for the bytes that all sessions buffer together.
//!
//! A large request is read only once all of it has been reserved, so half-read requests never wait for each other. The
//! size of a reply or a push is known only when it exists, so it is charged afterwards. Reservations leave a quarter of
//! the budget for those.
//!
//! | When | What happens |
//! |---|---|
//! | A request is large. | It waits for its reservation, in order of arrival. One of over half the budget waits only until a quarter is in use. |
//! | A reservation waits, or three quarters are used. | Memory [is short](MemoryBudget::is_short). Sessions read no request ahead, and one that holds memory for a very slow client is ended. |
//! | Replies and pushes exceed the budget. | Requests wait if their session is new, or its last reply was large. |
//! | They reach twice the budget. | All requests wait. |

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tokio::sync::{Mutex, Notify};

#[derive(Debug)]
pub(crate) struct MemoryBudget {
    limit: usize,
    used: AtomicUsize,
    freed: Notify,
    /// Held by the first task that waits for a reservation. The lock is fair, so small reservations cannot starve a
    /// large one.
    queue: Mutex<()>,
    /// Whether a reservation is waiting for memory.
    is_awaited: AtomicBool,
}

/// Bytes that count against the budget until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    pub(crate) budget: Arc<MemoryBudget>,
    bytes: usize,
}

impl MemoryBudget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: AtomicUsize::new(0),
            freed: Notify::new(),
            queue: Mutex::new(()),
            is_awaited: AtomicBool::new(false),
        })
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// Whether sessions should hold as little as they can.
    pub(crate) fn is_short(&self) -> bool {
        self.used() > self.reservable() || self.is_awaited.load(SeqCst)
    }

    /// Whether a handler may run. `is_small` says whether its reply is expected to be small.
    pub(crate) fn has_room(&self, is_small: bool) -> bool {
        self.used() <= if is_small { self.limit.saturating_mul(2) } else { self.limit }
    }

    /// Waits until the budget [has room](Self::has_room).
    pub(crate) async fn room(self: Arc<Self>, is_small: bool) {
        self.until(|| self.has_room(is_small)).await;
    }

    /// Reserves `bytes`, after any earlier reservations. A request for more than half of the budget is granted as if it
    /// were for half, or it might never be granted.
    pub(crate) async fn reserve(self: Arc<Self>, bytes: usize) -> Charge {
        let fits = || self.used() + bytes.min(self.limit / 2) <= self.reservable();
        let _first = self.queue.lock().await;
        if !fits() {
            let _waiting = FlagGuard::new(&self.is_awaited);
            self.until(fits).await;
        }
        let mut charge = Charge::new(self.clone());
        charge.set(bytes);
        charge
    }

    fn reservable(&self) -> usize {
        self.limit - self.limit / 4
    }

    async fn until(&self, condition: impl Fn() -> bool) {
        loop {
            let freed = self.freed.notified();
            if condition() {
                return;
            }
            freed.await;
        }
    }
}

impl Charge {
    pub(crate) fn new(budget: Arc<MemoryBudget>) -> Self {
        Self { budget, bytes: 0 }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Sets the charge to `bytes`, even if that exceeds the budget.
    pub(crate) fn set(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes > before {
            self.budget.used.fetch_add(bytes - before, SeqCst);
        } else if bytes < before {
            self.budget.used.fetch_sub(before - bytes, SeqCst);
            self.budget.freed.notify_waiters();
        }
    }

    pub(crate) fn merge(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Keeps a flag set until it is dropped.
struct FlagGuard<'a>(&'a AtomicBool);

impl<'a> FlagGuard<'a> {
    fn new(flag: &'a AtomicBool) -> Self {
        flag.store(true, SeqCst);
        Self(flag)
    }
}

impl Drop for FlagGuard<'_> {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn reservations_are_granted_in_order_even_one_over_the_limit() {
        let budget = MemoryBudget::new(100);
        let first = budget.clone().reserve(70).now_or_never().unwrap();
        let [mut huge, mut small] = [500, 5].map(|bytes| Box::pin(budget.clone().reserve(bytes)));
        assert!((&mut huge).now_or_never().is_none() && (&mut small).now_or_never().is_none());
        assert!(budget.is_short() && budget.has_room(false));

        drop(first);
        let huge = huge.now_or_never().unwrap();
        assert!((&mut small).now_or_never().is_none() && !budget.has_room(true));
        drop(huge);
        drop(small.now_or_never().unwrap());
        assert!(budget.used() == 0 && !budget.is_short());
    }
}
