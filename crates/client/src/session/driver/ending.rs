//! The end of a session that a server has closed or denied.

use std::task::Context;

use super::state::{State, Step};
use super::{Driver, SessionStatus};
use crate::error::CallError;

impl Driver {
    /// Ends the session with `cause`. It accepts no more calls, and looks for no other server.
    pub(super) fn end(&mut self, cause: CallError) -> Step {
        self.status.send_replace(SessionStatus::Ended(cause.clone()));
        self.mailbox.close();
        Step::Next(State::Ending(cause.into()))
    }

    /// Fails the calls that no server has, and waits for the stragglers.
    pub(super) fn ending(&mut self, cause: Box<CallError>, cx: &mut Context<'_>) -> Step {
        let is_abandoned = self.poll_closed(cx).is_ready();
        self.calls.end_failed();
        self.calls.fail_waiting(&cause);
        if is_abandoned || self.is_done() { Step::Closed } else { Step::Wait(State::Ending(cause)) }
    }
}
