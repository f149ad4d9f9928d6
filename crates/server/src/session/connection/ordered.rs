//! Serves a session's requests one at a time. The goodbye follows the last reply, so a handler that does not end must
//! be cut off in time for it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until, timeout};
use zklb_registry::settings::value::YEAR;
use zklb_wire::{Frame, GoodbyeReason};

use super::Connection;
use super::goodbye::before_drain_timeout;
use super::replies::{Outcome, handle};
use crate::session::failure::CutOff;
use crate::session::handler::Handler;
use crate::state::State;

impl Connection {
    pub(in crate::session) async fn serve_in_order(
        mut self: Box<Self>,
        mut handler: impl Handler,
        state: &State,
    ) {
        loop {
            let request = match poll_fn(|cx| self.poll_request(cx, state)).await {
                Ok(Some(request)) => request,
                Ok(None) => break,
                Err(error) => return drop(self.lost(&error, state)),
            };
            let Some(in_flight) = self.begin(&request, state) else { continue };
            let span = self.span(&request);
            let mut work = pin!(handle(&mut handler, request, span));
            let mut cut_off = None;
            let outcome = poll_fn(|cx| {
                if let Poll::Ready(outcome) = work.as_mut().poll(cx) {
                    return Poll::Ready(Ok(outcome));
                }
                self.exchange(cx)?;
                ready!(self.poll_cut_off(cx, &mut cut_off, state));
                let cut_off: Outcome = Ok(Err(CutOff.into()));
                Poll::Ready(Ok(cut_off))
            });
            match outcome.await {
                Ok(outcome) => self.finish(in_flight, outcome, state),
                Err(error) => {
                    let _straggler = self.lost(&error, state);
                    let _ = Box::pin(timeout(state.settings().drain_timeout, work)).await;
                    return;
                }
            }
        }
        drop(handler);
        self.say_goodbye(state);
        Box::pin(self.hang_up()).await;
    }

    /// Ready when the running request is to be dropped. In a session that is closed or whose key has gone, that is at the drain timeout.
    ///
    /// In a stop, it is just before the drain timeout, and only if other requests wait behind this one. The timeout
    /// would end the connection with no goodbye, and the client would have to assume that those requests have run too.
    fn poll_cut_off(
        &mut self,
        cx: &mut Context<'_>,
        timer: &mut Option<Pin<Box<Sleep>>>,
        state: &State,
    ) -> Poll<()> {
        let has_lost_key = self.session.dismissal().is_some();
        let after_timeout = || Instant::now() + state.settings().drain_timeout.min(YEAR);
        let (is_closed, cut_off_at) = match self.goodbye_reason() {
            _ if has_lost_key && state.stopping.is_cancelled() => {
                (true, before_drain_timeout(state, Duration::ZERO))
            }
            _ if has_lost_key => (true, after_timeout()),
            Some(GoodbyeReason::Closed) => (true, after_timeout()),
            Some(GoodbyeReason::Draining) => (false, before_drain_timeout(state, Duration::ZERO)),
            _ => return Poll::Pending,
        };
        ready!(timer.get_or_insert_with(|| Box::pin(sleep_until(cut_off_at))).as_mut().poll(cx));
        let mut unread = std::iter::from_fn(|| match self.link.poll_recv(cx) {
            Poll::Ready(frame) => frame.ok(),
            Poll::Pending => None,
        });
        let blocks_others = !self.inbox.is_empty()
            || unread.any(|frame| matches!(frame, Frame::Request { .. }))
            || self.link.paused_frame().is_some();
        if is_closed || blocks_others { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Whether a stop is in the last quarter of its drain timeout. A request that began then might be cut off, so it is
    /// left for the client to send to another server.
    pub(super) fn is_too_late_to_begin(&self, state: &State) -> bool {
        self.goodbye_reason() == Some(GoodbyeReason::Draining)
            && Instant::now() >= before_drain_timeout(state, state.settings().drain_timeout / 4)
    }
}
