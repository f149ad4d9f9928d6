//! What stands between a session's calls and its link: deadlines, the retry budget and the breaker.

use std::task::Context;

use tokio::time::{Instant, sleep_until};
use zklb_balance::Permit;
use zklb_registry::Address;

use super::Driver;
use crate::dial::Placed;
use crate::error::CallError;

impl Driver {
    /// Has the task woken at the next deadline, or at the end of the pause before a retry.
    pub(super) fn keep_time(&mut self, cx: &mut Context<'_>) {
        while let Some(at) = self.calls.alarm() {
            let alarm = self.alarm.get_or_insert_with(|| Box::pin(sleep_until(at)));
            if alarm.deadline() != at {
                alarm.as_mut().reset(at);
            }
            if alarm.as_mut().poll(cx).is_pending() {
                return;
            }
            self.calls.tick(Instant::now().max(at));
        }
    }

    pub(super) fn retry(&mut self, now: Instant) {
        let placer = &self.placer;
        self.calls.retry(now, |retries| {
            let (most, allowance) =
                placer.view.terms(|it| (it.tuning.retries, it.tuning.allowance));
            if retries >= most {
                return false;
            }
            let is_paid = placer.budget.lock().spend(allowance, now.into());
            placer.meters.get().inspect(|meters| meters.retried(is_paid));
            is_paid
        });
    }

    /// Tells the breaker how calls have ended, a batch at a time.
    pub(super) fn report(&mut self, server: &Address, now: Instant) {
        if let Some(outcomes) = self.calls.take_outcomes() {
            self.placer.view.roster.lock().called(server, outcomes, now.into());
        }
    }

    /// Sends what the breaker permits. What it does not waits for the trial or for the move.
    pub(super) fn send(&mut self, Placed { link, claim, max_payload }: &mut Placed, now: Instant) {
        if !self.calls.any_due() {
            return;
        }
        let permit = self.placer.view.roster.lock().permit(&claim.server);
        let most = match permit {
            Permit::All => usize::MAX,
            Permit::One => 1,
            Permit::Denied if self.stranded => {
                return self.calls.fail_waiting(&CallError::ShortCircuited);
            }
            Permit::Denied | Permit::Later => return,
        };
        let first_tries = self.calls.send(most, *max_payload, now, |frame| link.queue(frame));
        self.placer.budget.lock().earn(first_tries, now.into());
    }
}
