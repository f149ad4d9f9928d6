//! Stragglers: streamed replies, and slow calls of a concurrent session, that have been left behind on the old server.
//! That goes on with them after its goodbye.

use std::task::{Context, Poll};

use tokio::time::Instant;
use zklb_net::sys::Transport;
use zklb_wire::{Frame, Link};

use super::Driver;
use super::requests::poll_deadlines;
use super::state::{Connection, Timer};
use crate::metrics::Metrics;
use crate::placement::claim::Claim;
use crate::placement::dial::Placed;
use crate::session::calls::Calls;

/// One old connection, and the calls that are still on it.
pub(super) struct Stragglers {
    link: Link<Transport>,
    calls: Calls,
    timer: Option<Timer>,
}

impl Stragglers {
    /// Reads replies and sends cancels. Returns whether the connection is still needed. Dropping it cancels the calls
    /// that the server still has.
    fn exchange(&mut self, metrics: &Metrics, cx: &mut Context<'_>) -> bool {
        while let Poll::Ready(frame) = self.link.poll_recv(cx) {
            let Ok(frame) = frame else { return false };
            metrics.count_received(&frame);
            let is_in_place = match frame {
                Frame::Reply { id, status, payload } => {
                    self.calls.answer(id, status, payload, Instant::now())
                }
                frame => self.calls.feed_stream(frame),
            };
            if !is_in_place {
                return false;
            }
        }
        poll_deadlines(&mut self.calls, &mut self.timer, cx);
        self.calls.cancel_dropped(|cancel| self.link.queue(cancel));
        self.calls.poll_streams(cx, |frame| self.link.queue(frame));
        (self.calls.any_awaited() || self.calls.any_streams()) && self.link.drive(cx, true).is_ok()
    }
}

impl Driver {
    /// Keeps the connection open for any calls that its server is still running. The rest have not run, and are taken back.
    pub(super) fn after_goodbye(&mut self, connection: Connection) -> Claim {
        let Placed { link, claim, .. } = connection.placed;
        let calls = self.calls.split_off_stragglers();
        self.calls.requeue_unanswered(connection.cut_off);
        if calls.any_sent() || calls.any_streams() {
            self.stragglers.push(Stragglers { link, calls, timer: None });
        }
        claim
    }

    /// Handles the stragglers' replies. Those that are to be sent again join the session's other calls.
    pub(super) fn poll_stragglers(&mut self, cx: &mut Context<'_>) {
        if self.stragglers.is_empty() {
            return;
        }
        self.stragglers.retain_mut(|stragglers| {
            let is_open = stragglers.exchange(self.placer.metrics(), cx);
            if !is_open {
                stragglers.calls.requeue_unanswered(u64::MAX);
            }
            self.calls.adopt(&mut stragglers.calls);
            is_open
        });
        self.retry(Instant::now());
    }
}
