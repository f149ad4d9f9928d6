//! A limit on a client's unanswered requests, so that one slow service cannot tie up the whole process.

use std::num::NonZeroU32;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::CallError;

/// When a live setting changes the limits, a new bulkhead replaces this one. The requests that are already in flight do
/// not count against the new limits.
#[derive(Debug)]
pub(crate) struct Bulkhead {
    /// The most requests in flight, and the most that wait.
    pub(crate) size: (NonZeroU32, u32),
    flight: Arc<Semaphore>,
    queue: Semaphore,
}

impl Bulkhead {
    pub(crate) fn new(size @ (in_flight, queued): (NonZeroU32, u32)) -> Self {
        let room = |count: u32| Semaphore::new((count as usize).min(Semaphore::MAX_PERMITS));
        Self { size, flight: Arc::new(room(in_flight.get())), queue: room(queued) }
    }

    /// Waits for a place, in order of arrival, or fails at once if the queue is full. Safe to cancel.
    pub(crate) async fn enter(&self) -> Result<OwnedSemaphorePermit, CallError> {
        if let Ok(place) = self.flight.clone().try_acquire_owned() {
            return Ok(place);
        }
        let _queued = self.queue.try_acquire().map_err(|_| CallError::Rejected)?;
        self.flight.clone().acquire_owned().await.map_err(|_| CallError::Rejected)
    }
}
