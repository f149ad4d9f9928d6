//! The rules that apply only to a concurrent session, in which no call waits for another.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use tokio::time::Instant;

use super::{Calls, earliest, retry_pause};

/// A call that its server has had for this long is slow. A move does not wait for slow calls.
pub(crate) const SLOW_AFTER: Duration = Duration::from_millis(500);
/// How long abandoned requests may fill the server's limit before the session fails over. It is long, so that
/// reconnecting is no way around the limit of a server that is merely slow.
const BLOCKED_AFTER: Duration = Duration::from_secs(10);

impl Calls {
    pub(crate) fn is_concurrent(&self) -> bool {
        self.concurrency.is_some()
    }

    /// Whether the session is concurrent and awaits a [slow](SLOW_AFTER) call.
    pub(crate) fn any_slow(&self, now: Instant) -> bool {
        let mut slow = self.sent.iter().take_while(|sent| sent.at + SLOW_AFTER <= now);
        self.is_concurrent() && slow.any(|sent| sent.call.is_awaited())
    }

    /// Whether calls cannot be sent, because requests that nobody awaits have filled the server's limit for too long.
    pub(crate) fn is_blocked(&self, now: Instant) -> bool {
        !self.waiting.is_empty()
            && self.blocked_at().is_some_and(|at| at <= now && !self.any_awaited())
    }

    pub(super) fn blocked_at(&self) -> Option<Instant> {
        self.sent.back().filter(|_| self.room() == 0).map(|newest| newest.at + BLOCKED_AFTER)
    }

    /// Whether the server has any call that is not yet slow.
    pub(crate) fn any_recent(&self, now: Instant) -> bool {
        self.sent.back().is_some_and(|newest| now < newest.at + SLOW_AFTER)
    }

    /// Records that the server will answer this request after its goodbye. Returns false if it has no such request.
    pub(crate) fn outlast_goodbye(&mut self, id: u64) -> bool {
        let sent = self.position(id).filter(|_| self.is_concurrent());
        sent.map(|index| self.sent[index].outlasts_goodbye = true).is_some()
    }

    /// Takes out the calls and the streams that stay with the server after its goodbye.
    pub(crate) fn split_off_stragglers(&mut self) -> Self {
        let (stragglers, rest): (VecDeque<_>, _) =
            mem::take(&mut self.sent).into_iter().partition(|sent| sent.outlasts_goodbye);
        self.sent = rest;
        Self {
            sent: stragglers,
            streams: mem::take(&mut self.streams),
            concurrency: self.concurrency,
            expire_at: self.expire_at,
            ..Self::default()
        }
    }

    /// Takes back the `stragglers` that have failed or lost their server, so that the session can send them again.
    pub(crate) fn adopt(&mut self, stragglers: &mut Self) {
        if !(stragglers.failed.is_empty() && stragglers.waiting.is_empty()) {
            self.expire_at = earliest(self.expire_at, stragglers.expire_at);
            self.failed.append(&mut stragglers.failed);
            self.waiting.append(&mut stragglers.waiting);
        }
    }

    /// Gives each failed call a pause of its own before its retry, or ends it.
    pub(super) fn retry_each(&mut self, now: Instant, mut allow: impl FnMut(u32) -> bool) {
        for (mut call, error) in self.failed.drain(..) {
            if call.is_awaited() && allow(call.retries) {
                let until = now + retry_pause(call.retries);
                let until = call.deadline.map_or(until, |deadline| deadline.min(until));
                call.count_retry(error);
                self.expire_at = earliest(self.expire_at, Some(until));
                self.paused.push((until, call));
            } else {
                call.end(Err(error));
            }
        }
    }
}
