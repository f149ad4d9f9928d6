//! The lock under a leader election.

use std::time::Duration;

use crate::error::Error;
use crate::guard::Guard;
use crate::layout::name::Kind;
use crate::queue::Queue;
use crate::recipes::mutex::granted;

/// An exclusive lock whose contenders each publish a value, such as an address. It waits and fails as a
/// [`Mutex`](crate::Mutex) does. The crate `zklb-election` builds its elections on it.
///
/// It shares a path with Curator's `LeaderLatch`, or with kazoo's `Election`.
#[derive(Clone, Debug)]
pub struct LeaderLatch(pub(crate) Queue);

impl LeaderLatch {
    /// Joins the queue with `value`, of up to 64 KiB, and waits for the lock.
    pub async fn acquire(&self, value: &[u8]) -> Result<Guard, Error> {
        granted(self.0.acquire(Kind::Leadership, value, None).await)
    }

    /// Like [`Self::acquire`], but leaves the queue after waiting `timeout` for other contenders.
    pub async fn acquire_timeout(
        &self,
        value: &[u8],
        timeout: Duration,
    ) -> Result<Option<Guard>, Error> {
        self.0.acquire(Kind::Leadership, value, Some(timeout)).await
    }
}
