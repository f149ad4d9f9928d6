//! The end of a drain timeout, at which requests that have not begun must still be handed back to their client.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};
use zklb_wire::{Farewell, Frame};

use super::Connection;
use crate::state::State;

/// So long before the drain timeout, a request that holds up others is given up, to leave time for a goodbye.
const GOODBYE_TIME: Duration = Duration::from_millis(100);

impl Connection {
    fn is_stopping(&self) -> bool {
        matches!(self.goodbye, Some((Farewell::Draining, _)))
    }

    /// Ready when the running request is about to be cut off with others behind it. Without a goodbye, the client
    /// would have to assume that all of those have run too.
    pub(super) fn poll_cut_off(
        &mut self,
        cx: &mut Context<'_>,
        timer: &mut Option<Pin<Box<Sleep>>>,
        state: &State,
    ) -> Poll<()> {
        if !self.is_stopping() {
            return Poll::Pending;
        }
        let start = || Box::pin(sleep_until(before_timeout(state, Duration::ZERO)));
        ready!(timer.get_or_insert_with(start).as_mut().poll(cx));
        let mut unread = std::iter::from_fn(|| match self.link.poll_recv(cx) {
            Poll::Ready(frame) => frame.ok(),
            Poll::Pending => None,
        });
        let holds_up = !self.inbox.is_empty()
            || unread.any(|frame| matches!(frame, Frame::Request { .. }))
            || self.link.paused_frame().is_some();
        if holds_up { Poll::Ready(()) } else { Poll::Pending }
    }

    /// A request that begins in the last quarter might be cut off, and the client can send it to another server.
    pub(super) fn is_too_late_to_begin(&self, state: &State) -> bool {
        self.is_stopping()
            && Instant::now() >= before_timeout(state, state.settings().drain_timeout / 4)
    }
}

/// The moment that leaves a stopping server `time` until its drain timeout, and at least the time for a goodbye.
fn before_timeout(state: &State, time: Duration) -> Instant {
    state.begin_stop() + state.settings().drain_timeout.saturating_sub(time.max(GOODBYE_TIME))
}
