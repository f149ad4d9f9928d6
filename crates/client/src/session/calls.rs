//! A session's unanswered requests, and what becomes of each when it fails, is late or loses its server. There is no
//! I/O, and the time is passed in.
//!
//! Each request ends in one reply, or in one error that says whether it may have run. A request is sent again only if
//! it is known not to have run, or is idempotent. In an ordered session no request may run after a later one, so a
//! retry holds later requests back, and is given up once a later request may have run.

mod concurrent;
mod sent;
mod streams;

use std::collections::VecDeque;
use std::mem;
use std::num::NonZeroU16;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;
use zklb_balance::Outcomes;
use zklb_net::Backoff;
use zklb_wire::{Capabilities, Feature, Frame, MAX_METADATA, Status};

pub(crate) use self::concurrent::SLOW_AFTER;
use self::sent::Sent;
use crate::error::CallError;
use crate::session::call::Call;
use crate::session::reply_stream::{Sink, WINDOW};
use crate::session::request::Request;

/// An idempotent request is given up once this many servers have died holding it, since it may be what kills them.
const MAX_LOSSES: u8 = 5;

/// The queues of a session's calls. In an ordered session, the calls in `failed` are older than those in `sent`, and
/// those are older than the ones in `waiting`.
#[derive(Default)]
pub(crate) struct Calls {
    last_id: u64,
    /// How many requests the current server runs at once. It is `None` in an ordered session.
    concurrency: Option<NonZeroU16>,
    /// Calls that have failed and are safe to retry. In an ordered session they wait here until all that was sent
    /// behind them has been answered.
    failed: Vec<(Call, CallError)>,
    /// Calls that the server has yet to answer, oldest first.
    sent: VecDeque<Sent>,
    /// Calls that have yet to be sent, or to be sent again.
    waiting: VecDeque<Call>,
    /// The streamed replies that the server is sending, by their requests' ids.
    streams: Vec<(u64, Sink)>,
    /// Set if the server is of a release that cannot stream.
    lacks_streams: bool,
    /// In a concurrent session, the calls that wait for their retry, each with the end of its pause.
    paused: Vec<(Instant, Call)>,
    /// In an ordered session, the end of the pause before a retry. Nothing is sent until then.
    resume_at: Option<Instant>,
    /// When [`Self::tick`] must next look at the calls. It is no later than the first of: a deadline, a reply becoming
    /// overdue, the end of a pause in `paused`, and the session becoming [blocked](Self::is_blocked).
    expire_at: Option<Instant>,
    /// The successes and failures that the server's breaker has yet to be told.
    outcomes: Option<Outcomes>,
}

impl Calls {
    fn set_concurrency(&mut self, concurrency: Option<NonZeroU16>) {
        self.concurrency = concurrency;
    }

    /// Records what the session's new server has granted.
    pub(crate) fn set_capabilities(&mut self, capabilities: Capabilities) {
        self.set_concurrency(capabilities.concurrency);
        self.lacks_streams = !capabilities.has(Feature::Streams);
    }

    /// Numbers all the calls in `new`, and moves them behind those that wait to be sent.
    pub(crate) fn enqueue(&mut self, new: &mut VecDeque<Call>) {
        for call in new.iter_mut() {
            self.last_id += 1;
            call.set_id(self.last_id);
            self.expire_at = earliest(self.expire_at, call.deadline);
        }
        if self.waiting.is_empty() {
            mem::swap(&mut self.waiting, new);
        } else {
            self.waiting.append(new);
        }
    }

    /// Whether no call is left to wait for.
    pub(crate) fn is_empty(&self) -> bool {
        self.failed.is_empty()
            && self.waiting.is_empty()
            && self.paused.is_empty()
            && !self.any_awaited()
            && !self.any_streams()
    }

    /// Whether a server owes replies.
    pub(crate) fn any_sent(&self) -> bool {
        !self.sent.is_empty()
    }

    /// Whether the server owes a reply to any call that has neither timed out nor been dropped.
    pub(crate) fn any_awaited(&self) -> bool {
        self.sent.iter().any(|sent| sent.call.is_awaited())
    }

    /// Whether there are calls to send, and no retry or reply that they must wait for.
    pub(crate) fn any_due(&self) -> bool {
        !self.waiting.is_empty()
            && self.failed.is_empty()
            && self.resume_at.is_none()
            && self.room() > 0
    }

    /// How many more requests may be sent. A concurrent session keeps to the server's limit, because a request that
    /// waits here cannot be interrupted if the server is lost.
    fn room(&self) -> usize {
        self.concurrency
            .map_or(usize::MAX, |limit| usize::from(limit.get()).saturating_sub(self.sent.len()))
    }

    /// Passes up to `most` waiting requests to `queue`, which returns the position at which each frame
    /// ends. Returns how many had their first try.
    pub(crate) fn send(
        &mut self,
        most: usize,
        limit: usize,
        now: Instant,
        mut queue: impl FnMut(Frame) -> u64,
    ) -> u32 {
        let before = self.sent.len();
        let most = most.min(self.room());
        let mut first_tries = 0;
        while self.sent.len() - before < most
            && let Some(mut call) = self.waiting.pop_front()
        {
            if let Err(error) = check_size(&call.request, limit) {
                call.end(Err(error));
            } else if call.sink.is_some() && self.lacks_streams {
                call.end(Err(CallError::Unsupported("streamed replies")));
            } else if call.is_late(now) {
                call.end(Err(CallError::Expired));
            } else if call.is_awaited() {
                if call.sink.is_some() {
                    queue(Frame::Credit { id: call.id, bytes: WINDOW });
                }
                let timeout = call.deadline.map(|deadline| deadline - now);
                let metadata = call.request.metadata.clone();
                let payload = call.request.payload.clone();
                let end = queue(Frame::Request { id: call.id, timeout, metadata, payload });
                first_tries += u32::from(call.retries == 0 && call.losses == 0);
                append(&mut self.sent, Sent::new(call, now, end));
            }
        }
        self.expire_at = earliest(self.expire_at, self.blocked_at());
        first_tries
    }

    /// Forgets the calls that have been dropped before they were sent.
    pub(crate) fn forget_dropped(&mut self) {
        self.waiting.retain(|call| call.is_awaited());
    }

    /// Passes a cancel to `queue` for each call that has been dropped while the server has it.
    pub(crate) fn cancel_dropped(&mut self, mut queue: impl FnMut(Frame) -> u64) {
        for sent in self.sent.iter_mut().filter(|sent| sent.call.is_dropped()) {
            if !mem::replace(&mut sent.is_cancelled, true) {
                queue(Frame::Cancel(sent.call.id));
            }
        }
    }

    /// Where `id` is in `sent`, if the server may answer it now.
    fn position(&self, id: u64) -> Option<usize> {
        let answerable = if self.is_concurrent() { usize::MAX } else { 1 };
        self.sent.iter().take(answerable).position(|sent| sent.call.id == id)
    }

    /// Handles a reply. Returns false if the server may not answer that request now.
    pub(crate) fn answer(&mut self, id: u64, status: Status, payload: Bytes, now: Instant) -> bool {
        let Some(mut sent) = self.position(id).and_then(|index| self.sent.remove(index)) else {
            return false;
        };
        // A handler that is told of a cancel may well pass it on as an error of its own.
        let is_cancelled =
            status == Status::Cancelled || status == Status::Failed && sent.is_cancelled;
        if !is_cancelled {
            sent.count_outcome(status, now, &mut self.outcomes);
        } else if sent.call.is_late(now) {
            sent.count_outcome(Status::Expired, now, &mut self.outcomes);
        }
        let mut call = sent.call;
        let outcome = match status {
            Status::Ok | Status::Streaming => {
                self.begin_stream(&mut call, status, &payload);
                Ok(payload)
            }
            Status::Cancelled if call.is_late(now) => Err(CallError::TimedOut),
            _ => Err(failure(status, &payload)),
        };
        let may_retry = status == Status::Overloaded
            || status == Status::Failed && call.request.idempotent && !is_cancelled;
        match outcome {
            Err(error) if may_retry && !call.has_ended() => self.failed.push((call, error)),
            outcome => {
                if outcome.as_ref().err().is_none_or(CallError::may_have_run) {
                    self.keep_order();
                }
                call.end(outcome);
            }
        }
        true
    }

    /// Queues the failed calls to be sent again, or ends them. `allow` gets the number of retries that a call has had,
    /// and says whether it may have another.
    ///
    /// An ordered session waits until the server has answered everything. It then goes from the newest failure to the
    /// oldest, and stops at the first that is not allowed, because no request may run after a later one.
    pub(crate) fn retry(&mut self, now: Instant, mut allow: impl FnMut(u32) -> bool) {
        if self.is_concurrent() {
            return self.retry_each(now, allow);
        } else if self.any_sent() {
            return;
        }
        while let Some((mut call, error)) =
            self.failed.pop_if(|(call, _)| call.is_awaited() && allow(call.retries))
        {
            self.resume_at = Some(now + retry_pause(call.retries));
            call.count_retry(error);
            self.waiting.push_front(call);
        }
        self.end_failed();
    }

    /// When [`Self::tick`] may next have work.
    pub(crate) fn next_tick(&self) -> Option<Instant> {
        earliest(self.resume_at, self.expire_at)
    }

    /// Ends the calls whose time is up, and the pause before a retry.
    pub(crate) fn tick(&mut self, now: Instant) {
        self.resume_at.take_if(|at| *at <= now);
        if self.expire_at.take_if(|at| *at <= now).is_none() {
            return;
        }
        if self.failed.iter().any(|(call, _)| call.is_late(now)) {
            self.end_failed();
        }
        for (_, call) in self.paused.extract_if(.., |(until, _)| *until <= now) {
            self.waiting.push_front(call);
        }
        for call in self.waiting.iter_mut().filter(|call| call.is_late(now)) {
            call.end(Err(CallError::Expired));
        }
        self.waiting.retain(|call| !call.has_ended());
        for sent in self.sent.iter_mut().filter(|sent| sent.call.is_late(now)) {
            sent.call.end(Err(CallError::TimedOut));
            sent.count_outcome(Status::Expired, now, &mut self.outcomes);
        }

        let sent = self.sent.iter().flat_map(|sent| [sent.call.deadline, sent.overdue_at()]);
        let unsent = self.failed.iter().map(|(call, _)| call).chain(&self.waiting);
        let times = sent.chain(unsent.map(|call| call.deadline)).flatten();
        let times =
            times.chain(self.paused.iter().map(|(until, _)| *until)).chain(self.blocked_at());
        self.expire_at = times.filter(|at| *at > now).min();
    }

    /// The position in the stream at which the oldest unanswered request ends.
    pub(crate) fn end_of_oldest(&self) -> u64 {
        self.sent.front().map_or(0, |sent| sent.end)
    }

    /// How the calls have ended since this was last asked, for the server's breaker.
    pub(crate) fn take_outcomes(&mut self) -> Option<Outcomes> {
        self.outcomes.take()
    }

    /// Handles the loss of the server, which may have run the requests whose frames end at or before `reached`. Those
    /// that are safe to send again wait for the next server, in order, and the rest end. Failed calls are left to
    /// [`Self::retry`], unless a request behind them may have run.
    pub(crate) fn requeue_unanswered(&mut self, reached: u64) {
        self.streams = Vec::new();
        if self.sent.front().is_some_and(|sent| sent.end <= reached) {
            self.keep_order();
        }
        for Sent { mut call, end, .. } in self.sent.drain(..).rev() {
            if end <= reached {
                call.losses += 1;
                call.earlier_failure = Some(CallError::Interrupted.into());
            }
            let most = if call.request.idempotent { MAX_LOSSES } else { 1 };
            if call.losses >= most {
                call.end(Err(CallError::Interrupted));
            } else if !call.has_ended() {
                self.waiting.push_front(call);
            }
        }
    }

    /// Ends with `error` every call that waits to be sent.
    pub(crate) fn fail_waiting(&mut self, error: &CallError) {
        let paused = self.paused.drain(..).map(|(_, call)| call);
        self.waiting.drain(..).chain(paused).for_each(|mut call| call.end(Err(error.clone())));
    }

    /// Called when a request may have run. In an ordered session, no older request may then be retried.
    fn keep_order(&mut self) {
        if !self.is_concurrent() {
            self.end_failed();
        }
    }

    /// Ends each failed call with its own error, in place of a retry.
    pub(crate) fn end_failed(&mut self) {
        mem::take(&mut self.failed).into_iter().for_each(|(mut call, error)| call.end(Err(error)));
    }
}

/// The error for a `status` that is no success.
fn failure(status: Status, message: &[u8]) -> CallError {
    let message = || String::from_utf8_lossy(message).into();
    match status {
        Status::CutOff => CallError::Interrupted,
        Status::Panicked => CallError::Panicked,
        Status::BadRequest => CallError::BadRequest(message()),
        Status::Overloaded => CallError::Overloaded,
        Status::Expired => CallError::Expired,
        _ => CallError::Failed(message()),
    }
}

/// Fails if `request` is too large for a server with this `limit` on payloads.
fn check_size(request: &Request, limit: usize) -> Result<(), CallError> {
    if request.metadata.as_bytes().len() > MAX_METADATA {
        let cause = format!("its metadata is over the limit of {MAX_METADATA} bytes");
        return Err(CallError::Unencodable(cause));
    }
    let size = request.size();
    if size > limit { Err(CallError::TooLarge { size, limit }) } else { Ok(()) }
}

/// The pause before a request is sent again, after `retries` earlier retries. It has full jitter: it is anywhere
/// between zero and the backoff.
fn retry_pause(retries: u32) -> Duration {
    Backoff::default().nth(retries).mul_f64(fastrand::f64())
}

fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}

/// Appends `item`. A first push would allocate room for four items, but most sessions never have a second call under
/// way.
pub(super) fn append<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.capacity() == 0 {
        queue.reserve_exact(1);
    }
    queue.push_back(item);
}

#[cfg(test)]
mod tests;
