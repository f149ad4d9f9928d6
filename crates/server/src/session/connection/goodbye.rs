//! The end of a connection.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, timeout};
use tracing::debug;
use zklb_wire::{Frame, GoodbyeReason, LinkError};

use super::Connection;
use crate::session::inbox::Inbox;
use crate::session::outbox::Dismissal;
use crate::state::State;
use crate::state::counter::{Counted, Standing};
use crate::state::offer::Progress;

/// How long a client has to hang up after the goodbye.
const LINGER: Duration = Duration::from_secs(5);
/// The time before the drain timeout that is set aside for the goodbye. No request is waited for after that.
const GOODBYE_TIME: Duration = Duration::from_millis(100);

/// The instant that is `time` before a stopping server's drain timeout, but early enough for a goodbye.
pub(super) fn before_drain_timeout(state: &State, time: Duration) -> Instant {
    state.begin_stop() + state.settings().drain_timeout.saturating_sub(time.max(GOODBYE_TIME))
}

impl Connection {
    pub(super) fn goodbye_reason(&self) -> Option<GoodbyeReason> {
        self.goodbye.as_ref().map(|(reason, _)| *reason)
    }

    pub(super) fn has_said_goodbye(&self) -> bool {
        self.counted.is_none()
    }

    /// If the session's key has gone or the application has closed the session, drops the queued requests and makes that
    /// the goodbye's reason. A close replaces any other.
    pub(super) fn check_orders(&mut self) {
        if let Some(dismissal) = self.session.dismissal() {
            self.inbox = Inbox::default();
            self.goodbye.get_or_insert(match dismissal {
                Dismissal::Follow(_) => (GoodbyeReason::Moved, String::new()),
                Dismissal::Goodbye(reason, message) => (reason, message.into()),
            });
        }
        if self.session.is_closed()
            && self.goodbye_reason() != Some(GoodbyeReason::Closed)
            && let Some(message) = self.session.close_message()
        {
            self.inbox = Inbox::default();
            self.goodbye = Some((GoodbyeReason::Closed, message));
        }
    }

    /// Takes the session out of the server's count, and queues its last pushes, its last state and the goodbye.
    pub(super) fn say_goodbye(&mut self, state: &State) {
        self.straggler = self.mark_straggler(state);
        self.counted = None;
        self.pass = None;
        self.inbox = Inbox::default();
        let has_moved = self.goodbye_reason() == Some(GoodbyeReason::Moved);
        self.session.close(if has_moved { Progress::Moved } else { Progress::Closed });
        self.check_orders();
        self.queue_outbox();
        for id in &self.running {
            self.link.queue(Frame::Running(*id));
        }
        if let Some(Dismissal::Follow(follow)) = self.session.dismissal() {
            self.link.queue(follow);
        }
        if let Some((reason, message)) = self.goodbye.clone() {
            self.log.said_goodbye(reason);
            self.link.queue(Frame::Goodbye { reason, message });
        }
    }

    /// Lets streamed replies end, writes the last frames, and gives the client time to read them and hang up.
    pub(super) async fn hang_up(mut self: Box<Self>) {
        if !matches!(self.goodbye_reason(), Some(GoodbyeReason::Closed | GoodbyeReason::Violation))
        {
            let streams_ended = |cx: &mut Context<'_>| {
                let is_over = self.streams.is_empty() || self.exchange(cx).is_err();
                if is_over || self.streams.is_empty() { Poll::Ready(()) } else { Poll::Pending }
            };
            poll_fn(streams_ended).await;
        }
        let Self { mut link, log, account: _account, straggler, streams, .. } = *self;
        drop((log, streams));
        let flushed = link.flush().await;
        drop(straggler);
        if flushed.is_ok() {
            let _ = timeout(LINGER, link.linger()).await;
        }
    }

    /// Ends a connection that has failed. The session stops counting now, though its handlers may go on. Keep the
    /// result for as long as they do.
    pub(super) fn lost(mut self: Box<Self>, error: &LinkError, state: &State) -> Option<Counted> {
        if !self.has_said_goodbye() {
            self.log.lost(error);
        }
        debug!("session {} ended: {error}", self.session.0.id);
        self.straggler.take().or_else(|| self.mark_straggler(state))
    }

    /// Call this before the session is counted out, so that no status shows the server as idle in between.
    fn mark_straggler(&self, state: &State) -> Option<Counted> {
        (!self.running.is_empty() || !self.streams.is_empty())
            .then(|| state.counter.count_as(Standing::Straggler))
    }
}
