//! One session's part of the server's memory budget.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::sleep;
use zklb_wire::LinkError;

use crate::state::memory::{Charge, MemoryBudget};

/// What a session may hold without asking, so that small requests never wait and never touch the budget.
pub(super) const ALLOWANCE: usize = 32 * 1024;
/// The largest frame that is read without a reservation. With the read that ends it, it is within the allowance.
pub(super) const SMALL_FRAME: usize = ALLOWANCE / 2;
/// While memory is short, a client that holds some up must move this much in each period.
const MIN_PROGRESS: u64 = 64 * 1024;
const PROGRESS_PERIOD: Duration = Duration::from_secs(2);

pub(super) struct Account {
    charge: Charge,
    reservation: Option<BoxFuture<'static, Charge>>,
    recovery: Option<BoxFuture<'static, ()>>,
    /// While the client is awaited: the end of the period, which yields the bytes moved before it began.
    period: Option<BoxFuture<'static, u64>>,
}

impl Account {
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

    /// Leaves the line for a reservation, so as not to hold up those behind.
    pub(super) fn stop_reserving(&mut self) {
        self.reservation = None;
    }

    /// Ready once a handler may run, which is or is not expected to make a small reply.
    pub(super) fn poll_room(&mut self, cx: &mut Context<'_>, is_small: bool) -> Poll<()> {
        if !self.charge.budget.has_room(is_small) {
            let recover = || self.charge.budget.clone().room(is_small).boxed();
            ready!(self.recovery.get_or_insert_with(recover).poll_unpin(cx));
        }
        self.recovery = None;
        Poll::Ready(())
    }

    /// The session now holds so many bytes.
    pub(super) fn hold(&mut self, bytes: usize) {
        self.charge.set(bytes.saturating_sub(ALLOWANCE));
    }

    /// Fails if the client is `awaited`, holds up memory that others need, and has `moved` too few bytes lately.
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
