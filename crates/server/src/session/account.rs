//! One session's part of the server's limit on buffered bytes.
//!
//! A session counts its requests until they are answered, and its replies and pushes until the client has taken them.
//! Only what exceeds an allowance is charged to the server's budget, so most sessions never touch that. A large request
//! is reserved in full before the rest of it is read, so half-read requests never wait for each other.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::sleep;
use zklb_wire::LinkError;

use crate::state::memory::{Charge, MemoryBudget};

/// The bytes that a session may hold without charging the budget, so that small requests never wait.
pub(super) const UNCHARGED: usize = 32 * 1024;
/// The largest frame that is read without a reservation. Together with the read that completes it, it fits in
/// [`UNCHARGED`].
pub(super) const SMALL_FRAME: usize = UNCHARGED / 2;
/// While memory is short, a client whose session holds some must send or read this many bytes in each period.
const MIN_PROGRESS: u64 = 64 * 1024;
const PROGRESS_PERIOD: Duration = Duration::from_secs(2);

pub(super) struct MemoryAccount {
    charge: Charge,
    /// The wait for memory for a large frame.
    reservation: Option<BoxFuture<'static, Charge>>,
    /// The wait for the budget to have room for another reply.
    recovery: Option<BoxFuture<'static, ()>>,
    /// Set while the server waits for the client. It ends with the period, and yields how many bytes had been moved
    /// when that began.
    period: Option<BoxFuture<'static, u64>>,
}

impl MemoryAccount {
    pub(super) fn new(budget: Arc<MemoryBudget>) -> Self {
        Self { charge: Charge::new(budget), reservation: None, recovery: None, period: None }
    }

    pub(super) fn is_short(&self) -> bool {
        self.charge.budget.is_short()
    }

    /// Ready once a frame of this size may be read. The next [`Self::hold`] must include it.
    pub(super) fn poll_reserve(&mut self, cx: &mut Context<'_>, bytes: usize) -> Poll<()> {
        let reserve = || self.charge.budget.clone().reserve(bytes).boxed();
        let granted = ready!(self.reservation.get_or_insert_with(reserve).poll_unpin(cx));
        self.charge.merge(granted);
        self.reservation = None;
        Poll::Ready(())
    }

    /// Gives up the wait for a reservation, so that it does not hold up the sessions behind it.
    pub(super) fn stop_reserving(&mut self) {
        self.reservation = None;
    }

    /// Ready once the budget has room for a handler to run. `is_small` says whether its reply is expected to be small.
    pub(super) fn poll_room(&mut self, cx: &mut Context<'_>, is_small: bool) -> Poll<()> {
        if !self.charge.budget.has_room(is_small) {
            let recover = || self.charge.budget.clone().room(is_small).boxed();
            ready!(self.recovery.get_or_insert_with(recover).poll_unpin(cx));
        }
        self.recovery = None;
        Poll::Ready(())
    }

    /// Records that the session now holds so many bytes in all.
    pub(super) fn hold(&mut self, bytes: usize) {
        self.charge.set(bytes.saturating_sub(UNCHARGED));
    }

    /// Fails if the session holds memory that others need, and its client is too slow to free it. `awaited` says
    /// whether the server is waiting for the client to send or read, and `moved` is the total of bytes in both
    /// directions so far.
    pub(super) fn check_progress(
        &mut self,
        cx: &mut Context<'_>,
        awaited: bool,
        moved: u64,
    ) -> Result<(), LinkError> {
        if !awaited || self.charge.bytes() == 0 {
            self.period = None;
            return Ok(());
        }
        let begin = || sleep(PROGRESS_PERIOD).map(move |()| moved).boxed();
        while let Poll::Ready(before) = self.period.get_or_insert_with(begin).poll_unpin(cx) {
            self.period = None;
            if moved - before < MIN_PROGRESS && self.is_short() {
                return Err(LinkError::Stalled(PROGRESS_PERIOD));
            }
        }
        Ok(())
    }
}
