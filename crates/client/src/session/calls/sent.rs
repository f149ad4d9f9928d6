//! A request that has been sent, and how its outcome counts with the server's circuit breaker.

use std::mem;

use tokio::time::Instant;
use zklb_balance::Outcomes;
use zklb_wire::Status;

use crate::session::call::Call;

pub(super) struct Sent {
    pub(super) call: Call,
    pub(super) at: Instant,
    /// The position in the stream at which its frame ends.
    pub(super) end: u64,
    /// Whether its outcome has been counted for the breaker.
    is_counted: bool,
    /// Whether the server has been told that nobody waits for it.
    pub(super) is_cancelled: bool,
    /// Whether the server has said that it will answer after its goodbye.
    pub(super) outlasts_goodbye: bool,
}

impl Sent {
    pub(super) fn new(call: Call, at: Instant, end: u64) -> Self {
        Self { call, at, end, is_counted: false, is_cancelled: false, outlasts_goodbye: false }
    }

    /// When the lack of a reply counts against the server: at the deadline, but not before the server has
    /// had half of the timeout, since the rest may have been lost on our side.
    pub(super) fn overdue_at(&self) -> Option<Instant> {
        let (deadline, timeout) = self.call.deadline.zip(self.call.request.timeout)?;
        (!self.is_counted).then(|| deadline.max(self.at + timeout / 2))
    }

    /// Adds the request's outcome to `outcomes`, once. A timeout is not counted before the request is
    /// [overdue](Self::overdue_at).
    pub(super) fn count_outcome(
        &mut self,
        status: Status,
        now: Instant,
        outcomes: &mut Option<Outcomes>,
    ) {
        let is_early = || self.overdue_at().is_some_and(|at| now < at);
        if status == Status::Expired && is_early() || mem::replace(&mut self.is_counted, true) {
            return;
        }
        let sent_at = self.at.into_std();
        let all =
            outcomes.get_or_insert(Outcomes { calls: 0, failures: 0, sent_at, round_trip: None });
        all.calls += 1;
        all.failures +=
            u32::from(!matches!(status, Status::Ok | Status::Streaming | Status::BadRequest));
        all.sent_at = sent_at;
        if let Status::Ok | Status::Streaming | Status::Expired = status {
            all.round_trip = Some(now - self.at);
        }
    }
}
