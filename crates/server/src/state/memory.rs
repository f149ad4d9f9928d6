//! The bytes that all sessions hold together, and the line of those that wait for more.
//!
//! A large request is read only once all of it has been reserved, so half-read frames never wait for each other.
//! The size of a reply or a push is known only when it exists, so it is charged afterwards. A quarter of the
//! budget is left for those, and if they use that up too, handlers wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::{Mutex, Notify};

#[derive(Debug)]
pub(crate) struct MemoryBudget {
    limit: usize,
    used: AtomicUsize,
    freed: Notify,
    /// Held by the first of those that wait for a reservation, so that small ones cannot starve a large one.
    line: Mutex<()>,
    waiting: AtomicUsize,
}

/// Bytes that count against the budget until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    pub(crate) budget: Arc<MemoryBudget>,
    bytes: usize,
}

impl MemoryBudget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        let (used, freed, line, waiting) = Default::default();
        Arc::new(Self { limit, used, freed, line, waiting })
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// Whether sessions should hold as little as they can.
    pub(crate) fn is_short(&self) -> bool {
        self.used() > self.reservable() || self.waiting.load(SeqCst) > 0
    }

    pub(crate) fn is_overdrawn(&self) -> bool {
        self.used() > self.limit
    }

    /// Waits until it is not overdrawn.
    pub(crate) async fn recovered(self: Arc<Self>) {
        self.until(|| !self.is_overdrawn()).await;
    }

    /// Waits its turn for `bytes`. More than there can ever be is granted when nothing else is held.
    pub(crate) async fn reserve(self: Arc<Self>, bytes: usize) -> Charge {
        let _waiting = Waiting::new(&self.waiting);
        let _first = self.line.lock().await;
        self.until(|| self.used() == 0 || self.used() + bytes <= self.reservable()).await;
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

    /// Makes it `bytes`, whether or not the budget has them.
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

/// Counts one waiter until it is dropped.
struct Waiting<'a>(&'a AtomicUsize);

impl<'a> Waiting<'a> {
    fn new(waiting: &'a AtomicUsize) -> Self {
        waiting.fetch_add(1, SeqCst);
        Self(waiting)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn reservations_are_granted_in_order_and_one_over_the_limit_when_it_is_alone() {
        let budget = MemoryBudget::new(100);
        let first = budget.clone().reserve(70).now_or_never().unwrap();
        let [mut huge, mut small] = [500, 5].map(|bytes| Box::pin(budget.clone().reserve(bytes)));
        assert!((&mut huge).now_or_never().is_none() && (&mut small).now_or_never().is_none());
        assert!(budget.is_short() && !budget.is_overdrawn());

        drop(first);
        let huge = huge.now_or_never().unwrap();
        assert!((&mut small).now_or_never().is_none() && budget.is_overdrawn());
        drop(huge);
        drop(small.now_or_never().unwrap());
        assert!(budget.used() == 0 && !budget.is_short());
    }
}
