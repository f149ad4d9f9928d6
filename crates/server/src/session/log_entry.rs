//! A session's line in the access log, and its part in the server's traffic.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use zklb_log::access::{self, Arrival, Connection, Ending, Peer, Volume};
use zklb_wire::{Frame, GoodbyeReason, LinkError};

use super::Inner;
use crate::state::State;

/// It is logged when it is dropped, so also if the session's task is aborted.
pub(super) struct LogEntry {
    state: Arc<State>,
    session: Arc<Inner>,
    started: Instant,
    volume: Volume,
    /// The part of that which the server has yet to count.
    unreported: Volume,
    ending: Ending,
}

impl LogEntry {
    pub(super) fn new(state: Arc<State>, session: Arc<Inner>, started: Instant) -> Self {
        // These are the only causes of an abort.
        let ending = if state.config.ha { Ending::TermEnded } else { Ending::DrainTimeout };
        let (volume, unreported) = Default::default();
        Self { state, session, started, volume, unreported, ending }
    }

    /// Only payloads count, so that an idle session has no traffic.
    pub(super) fn received(&mut self, payload: &[u8]) {
        self.unreported += Volume::incoming(payload.len());
    }

    pub(super) fn queued(&mut self, message: &Frame) {
        if let Frame::Reply { payload, .. } | Frame::Push(payload) = message {
            self.unreported += Volume::outgoing(payload.len());
        }
    }

    /// Sessions share the server's counters, and so touch them once for each batch.
    pub(super) fn report(&mut self) {
        self.volume += self.unreported;
        self.state.count_bytes(mem::take(&mut self.unreported));
    }

    pub(super) fn lost(&mut self, error: &LinkError) {
        self.ending = match error {
            LinkError::Closed => Ending::Closed(Peer::Client),
            LinkError::Silent(_) => Ending::Timeout(Peer::Client),
            LinkError::Stalled(_) => Ending::ClientStalled,
            LinkError::Io(error) => Ending::failure(Peer::Client, error.kind()),
            _ => Ending::Error(Peer::Client),
        };
    }

    pub(super) fn dismissed(&mut self, reason: GoodbyeReason) {
        self.ending = match reason {
            GoodbyeReason::Moved => Ending::Moved,
            GoodbyeReason::Draining => Ending::ServerStopped,
            GoodbyeReason::Closed => Ending::Closed(Peer::Server),
            GoodbyeReason::Violation => Ending::Error(Peer::Client),
            _ => Ending::InternalError,
        };
    }
}

impl Drop for LogEntry {
    fn drop(&mut self) {
        self.report();
        if !access::is_enabled() {
            return;
        }
        let address = self.state.counter.status().address;
        let connection = Connection {
            service: self.state.service(),
            arrival: Arrival { client: self.session.peer, at: self.started },
            server: address.as_ref().map(|address| address as _),
            session: Some(&self.session.id),
            volume: self.volume,
        };
        access::record(&connection, self.ending);
    }
}
