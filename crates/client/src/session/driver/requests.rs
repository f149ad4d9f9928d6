//! Applies deadlines, the retry budget and the circuit breaker to a session's calls.

use std::task::Context;

use tokio::time::{Instant, sleep_until};
use zklb_balance::Permit;
use zklb_registry::Address;

use super::Driver;
use super::state::{Connection, Timer};
use crate::error::CallError;
use crate::metrics::Metric;
use crate::placement::dial::Placed;
use crate::session::calls::Calls;

/// Ends the calls that are late, and has the task woken at the next deadline or at the end of a pause before a retry.
pub(super) fn poll_deadlines(calls: &mut Calls, timer: &mut Option<Timer>, cx: &mut Context<'_>) {
    while let Some(at) = calls.next_tick() {
        let timer = timer.get_or_insert_with(|| Box::pin(sleep_until(at)));
        if timer.deadline() != at {
            timer.as_mut().reset(at);
        }
        if timer.as_mut().poll(cx).is_pending() {
            return;
        }
        calls.tick(Instant::now().max(at));
    }
}

impl Driver {
    /// Retries the failed calls that the limit on retries and the client's budget allow, and ends the rest.
    pub(super) fn retry(&mut self, now: Instant) {
        let Self { placer, budget, calls, .. } = self;
        calls.retry(now, |retries| {
            let (most, rules) =
                placer.discovery().settings(|it| (it.values.retries, it.budget_rules()));
            if retries >= most {
                return false;
            }
            let within_budget = budget.lock().spend(rules, now.into());
            placer.metrics().record(Metric::Retry { within_budget });
            within_budget
        });
    }

    /// Tells the breaker how calls have ended, a batch at a time.
    pub(super) fn report_to_breaker(&mut self, server: &Address, now: Instant) {
        if let Some(outcomes) = self.calls.take_outcomes() {
            self.placer.discovery().roster.lock().called(server, outcomes, now.into());
        }
    }

    /// Sends the requests that the server's breaker permits. The rest wait for the outcome of a trial request, or for a
    /// move.
    pub(super) fn send(&mut self, connection: &mut Connection, now: Instant) {
        let Placed { link, claim, max_payload, .. } = &mut connection.placed;
        if !self.calls.any_due() {
            return;
        }
        // A key has no other server, and must not suffer for the failures of its owner's other keys.
        let permit = match self.identity.needs_owner {
            true => Permit::All,
            false => self.placer.discovery().roster.lock().permit(&claim.server),
        };
        let most = match permit {
            Permit::All => usize::MAX,
            Permit::One => 1,
            Permit::Denied if connection.stranded => {
                return self.calls.fail_waiting(&CallError::ShortCircuited);
            }
            Permit::Denied | Permit::Later => return,
        };
        let first_tries = self.calls.send(most, *max_payload, now, |request| {
            self.placer.metrics().count_sent(&request);
            link.queue(request)
        });
        self.budget.lock().earn(first_tries, now.into());
    }
}
