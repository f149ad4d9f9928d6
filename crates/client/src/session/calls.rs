//! A session's unanswered requests, and what becomes of each when it fails, is late or loses its
//! server. No I/O, and the time is passed in.

use std::collections::VecDeque;
use std::mem;

use bytes::Bytes;
use fastrand::Rng;
use tokio::time::Instant;
use zklb_balance::{Outcomes, retry_pause};
use zklb_wire::{Frame, Status};

use crate::error::CallError;
use crate::session::call::Call;

/// A request that has been on this many servers when they died is suspected of killing them.
const MAX_LOSSES: u8 = 5;

struct Sent {
    call: Call,
    at: Instant,
    /// The position in the stream at which its frame ends.
    end: u64,
    /// Whether it has counted for or against the server.
    judged: bool,
}

impl Sent {
    /// When the lack of a reply counts against the server: at the deadline, but not before the server has
    /// had half of the timeout, since the rest may have been lost on our side.
    fn overdue_at(&self) -> Option<Instant> {
        let (deadline, timeout) = self.call.deadline.zip(self.call.request.timeout)?;
        (!self.judged).then(|| deadline.max(self.at + timeout / 2))
    }

    fn judge(&mut self, status: Status, now: Instant, outcomes: &mut Option<Outcomes>) {
        let is_early = || self.overdue_at().is_some_and(|at| now < at);
        if status == Status::Expired && is_early() || mem::replace(&mut self.judged, true) {
            return;
        }
        let sent_at = self.at.into_std();
        let all =
            outcomes.get_or_insert(Outcomes { calls: 0, failures: 0, sent_at, round_trip: None });
        all.calls += 1;
        all.failures += u32::from(!matches!(status, Status::Ok | Status::BadRequest));
        all.sent_at = sent_at;
        if let Status::Ok | Status::Expired = status {
            all.round_trip = Some(now - self.at);
        }
    }
}

/// Those in `failed` are older than those in `sent`, and those are older than those in `waiting`.
#[derive(Default)]
pub(crate) struct Calls {
    last_id: u64,
    /// Safe to retry, and still in order if none of those sent behind them runs to an end.
    failed: Vec<(Call, CallError)>,
    sent: VecDeque<Sent>,
    waiting: VecDeque<Call>,
    /// The end of the pause before a retry.
    resume_at: Option<Instant>,
    /// No later than the earliest deadline or verdict.
    expire_at: Option<Instant>,
    outcomes: Option<Outcomes>,
}

impl Calls {
    pub(crate) fn push(&mut self, mut call: Call) {
        self.last_id += 1;
        call.id = self.last_id;
        self.expire_at = earliest(self.expire_at, call.deadline);
        append(&mut self.waiting, call);
    }

    /// Whether no call is left to wait for.
    pub(crate) fn is_empty(&self) -> bool {
        self.failed.is_empty() && self.waiting.is_empty() && !self.any_awaited()
    }

    /// Whether a server owes replies.
    pub(crate) fn any_sent(&self) -> bool {
        !self.sent.is_empty()
    }

    /// Whether it owes any that have neither timed out nor been cancelled.
    pub(crate) fn any_awaited(&self) -> bool {
        self.sent.iter().any(|sent| sent.call.is_awaited())
    }

    /// Whether there are calls to send, and no retry that they must wait for.
    pub(crate) fn any_due(&self) -> bool {
        !self.waiting.is_empty() && self.failed.is_empty() && self.resume_at.is_none()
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
        let (before, mut first_tries) = (self.sent.len(), 0);
        while self.sent.len() - before < most
            && let Some(mut call) = self.waiting.pop_front()
        {
            let payload = call.request.payload.clone();
            if payload.len() > limit {
                call.end(Err(CallError::TooLarge { size: payload.len(), limit }));
            } else if call.is_late(now) {
                call.end(Err(CallError::Expired));
            } else if call.is_awaited() {
                let timeout = call.deadline.map(|deadline| deadline - now);
                let end = queue(Frame::Request { id: call.id, timeout, payload });
                first_tries += u32::from(call.retries == 0 && call.losses == 0);
                append(&mut self.sent, Sent { call, at: now, end, judged: false });
            }
        }
        first_tries
    }

    /// Takes in the reply to the oldest request. Returns false if `id` is not its id.
    pub(crate) fn answer(&mut self, id: u64, status: Status, payload: Bytes, now: Instant) -> bool {
        let Some(mut sent) = self.sent.pop_front_if(|sent| sent.call.id == id) else {
            return false;
        };
        sent.judge(status, now, &mut self.outcomes);
        let mut call = sent.call;
        let message = || String::from_utf8_lossy(&payload).into();
        let outcome = match status {
            Status::Ok => Ok(payload),
            Status::Failed => Err(CallError::Failed(message())),
            Status::Panicked => Err(CallError::Panicked),
            Status::BadRequest => Err(CallError::BadRequest(message())),
            Status::Overloaded => Err(CallError::Overloaded),
            Status::Expired => Err(CallError::Expired),
        };
        let may_retry =
            status == Status::Overloaded || status == Status::Failed && call.request.idempotent;
        match outcome {
            Err(error) if may_retry && !call.has_ended() => self.failed.push((call, error)),
            outcome => {
                if outcome.as_ref().err().is_none_or(CallError::may_have_run) {
                    self.give_up();
                }
                call.end(outcome);
            }
        }
        true
    }

    /// Once nothing else is with the server, each failed call is retried if `allow` grants it one more
    /// than the retries that it has had. The newest go first, since none may run after a later one.
    pub(crate) fn retry(&mut self, now: Instant, mut allow: impl FnMut(u32) -> bool) {
        if self.any_sent() {
            return;
        }
        while let Some((mut call, error)) =
            self.failed.pop_if(|(call, _)| call.is_awaited() && allow(call.retries))
        {
            self.resume_at = Some(now + retry_pause(call.retries, &mut Rng::new()));
            call.retries += 1;
            call.earlier = Some(error).filter(CallError::may_have_run).or(call.earlier.take());
            self.waiting.push_front(call);
        }
        self.give_up();
    }

    /// When [`Self::tick`] may next have work.
    pub(crate) fn alarm(&self) -> Option<Instant> {
        earliest(self.resume_at, self.expire_at)
    }

    /// Ends the calls whose time is up, and the pause before a retry.
    pub(crate) fn tick(&mut self, now: Instant) {
        self.resume_at.take_if(|at| *at <= now);
        if self.expire_at.take_if(|at| *at <= now).is_none() {
            return;
        }
        if self.failed.iter().any(|(call, _)| call.is_late(now)) {
            self.give_up();
        }
        for call in self.waiting.iter_mut().filter(|call| call.is_late(now)) {
            call.end(Err(CallError::Expired));
        }
        self.waiting.retain(|call| !call.has_ended());
        for sent in self.sent.iter_mut().filter(|sent| sent.call.is_late(now)) {
            sent.call.end(Err(CallError::TimedOut));
            sent.judge(Status::Expired, now, &mut self.outcomes);
        }

        let sent = self.sent.iter().flat_map(|sent| [sent.call.deadline, sent.overdue_at()]);
        let unsent = self.failed.iter().map(|(call, _)| call).chain(&self.waiting);
        let times = sent.chain(unsent.map(|call| call.deadline)).flatten();
        self.expire_at = times.filter(|at| *at > now).min();
    }

    /// The position in the stream at which the oldest unanswered request ends.
    pub(crate) fn end_of_oldest(&self) -> u64 {
        self.sent.front().map_or(0, |sent| sent.end)
    }

    /// What has been learned of the server since the last call.
    pub(crate) fn take_outcomes(&mut self) -> Option<Outcomes> {
        self.outcomes.take()
    }

    /// The server is gone, and may have run the frames that end at or before `reached`. Whatever is
    /// safe to send again waits for the next server, in order. Failed calls are left to [`Self::retry`], unless
    /// one behind them may have run.
    pub(crate) fn take_back(&mut self, reached: u64) {
        if self.sent.front().is_some_and(|sent| sent.end <= reached) {
            self.give_up();
        }
        for Sent { mut call, end, .. } in self.sent.drain(..).rev() {
            if end <= reached {
                (call.losses, call.earlier) = (call.losses + 1, Some(CallError::Interrupted));
            }
            if call.losses >= if call.request.idempotent { MAX_LOSSES } else { 1 } {
                call.end(Err(CallError::Interrupted));
            } else if !call.has_ended() {
                self.waiting.push_front(call);
            }
        }
    }

    pub(crate) fn fail_waiting(&mut self, error: &CallError) {
        self.waiting.drain(..).for_each(|mut call| call.end(Err(error.clone())));
    }

    fn give_up(&mut self) {
        mem::take(&mut self.failed).into_iter().for_each(|(mut call, error)| call.end(Err(error)));
    }
}

fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}

/// Most sessions never have a second call under way, and so need no room for four.
pub(super) fn append<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.capacity() == 0 {
        queue.reserve_exact(1);
    }
    queue.push_back(item);
}

#[cfg(test)]
mod tests;
