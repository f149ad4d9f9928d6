//! Calls that a concurrent session has left behind with a server, which answers them after its goodbye.

use std::task::{Context, Poll};

use tokio::time::Instant;
use zklb_wire::{Frame, Link, Message};
use zklb_zk::sys::Transport;

use super::Driver;
use super::requests::keep_time;
use super::state::{Connection, Timer};
use crate::metrics::Metrics;
use crate::placement::claim::Claim;
use crate::placement::dial::Placed;
use crate::session::calls::Calls;

/// One old connection, and the calls that are still on it.
pub(super) struct Stragglers {
    link: Link<Transport>,
    calls: Calls,
    alarm: Option<Timer>,
}

impl Stragglers {
    /// Returns whether the connection is of any further use. To drop it cancels what the server still has.
    fn exchange(&mut self, metrics: &Metrics, cx: &mut Context<'_>) -> bool {
        while let Poll::Ready(message) = self.link.poll_message(cx) {
            let Ok(message) = message else { return false };
            metrics.count_received(&message);
            let Message::Frame(Frame::Reply { id, status, payload }) = message else {
                return false;
            };
            if !self.calls.answer(id, status, payload, Instant::now()) {
                return false;
            }
        }
        keep_time(&mut self.calls, &mut self.alarm, cx);
        self.calls.cancel_dropped(|cancel| self.link.queue_message(cancel));
        self.calls.any_awaited() && self.link.upkeep(cx, true).is_ok()
    }
}

impl Driver {
    /// Takes back the calls that have no reply, but for those that the server has kept as it `said_goodbye`. The
    /// connection stays open only for those.
    pub(super) fn hang_up(&mut self, connection: Connection, said_goodbye: bool) -> Claim {
        let Placed { link, claim, .. } = connection.placed;
        if said_goodbye {
            let calls = self.calls.split_off_stragglers();
            self.calls.take_back(connection.cut_off);
            if calls.any_sent() {
                self.stragglers.push(Stragglers { link, calls, alarm: None });
            }
        } else {
            self.calls.take_back(link.written());
        }
        claim
    }

    /// Takes in the stragglers' replies. Those that are to be sent again join the session's other calls.
    pub(super) fn follow_stragglers(&mut self, cx: &mut Context<'_>) {
        self.stragglers.retain_mut(|stragglers| {
            let is_open = stragglers.exchange(self.placer.metrics(), cx);
            if !is_open {
                stragglers.calls.take_back(u64::MAX);
            }
            self.calls.adopt(&mut stragglers.calls);
            is_open
        });
    }
}
