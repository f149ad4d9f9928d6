//! The end of a session that its service will have no more.

use std::task::Context;

use super::state::{State, Step};
use super::{Driver, Standing};
use crate::error::CallError;

impl Driver {
    /// Takes no more calls, and looks for no other server.
    pub(super) fn end(&mut self, cause: CallError) -> Step {
        self.standing.send_replace(Standing::Ended(cause.clone()));
        self.mailbox.close();
        Step::Next(State::Ending(cause.into()))
    }

    /// Fails the calls that no server has, and waits for the stragglers.
    pub(super) fn ending(&mut self, cause: Box<CallError>, cx: &mut Context<'_>) -> Step {
        let is_abandoned = self.poll_closed(cx).is_ready();
        self.calls.give_up();
        self.calls.fail_waiting(&cause);
        if is_abandoned || self.is_done() { Step::Closed } else { Step::Wait(State::Ending(cause)) }
    }
}
