//! A session's line in the access log, and its part in the server's traffic.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use zklb_log::access::{self, Arrival, Connection, Ending, Peer, Volume};
use zklb_wire::{Frame, GoodbyeReason, LinkError};

use super::Inner;
use crate::state::State;

/// The line is written when this is dropped, so it is also written if the session's task is aborted.
pub(super) struct LogEntry {
    state: Arc<State>,
    session: Arc<Inner>,
    started: Instant,
    volume: Volume,
    /// The bytes that have yet to be added to `volume` and to the server's counters.
    unreported: Volume,
    ending: Ending,
}

impl LogEntry {
    pub(super) fn new(state: Arc<State>, session: Arc<Inner>, started: Instant) -> Self {
        // This ending stands only if the task is aborted, and these are the only causes of an abort.
        let ending = if state.config.ha { Ending::TermEnded } else { Ending::DrainTimeout };
        Self {
            state,
            session,
            started,
            volume: Volume::default(),
            unreported: Volume::default(),
            ending,
        }
    }

    /// Counts a request. Only payloads count, so that an idle session has no traffic.
    pub(super) fn received(&mut self, payload: &[u8]) {
        self.unreported += Volume::incoming(payload.len());
    }

    pub(super) fn queued(&mut self, frame: &Frame) {
        if let Some(payload) = frame.server_payload() {
            self.unreported += Volume::outgoing(payload.len());
        }
    }

    /// Adds the latest bytes to the server's counters. Sessions share those, so each does this only once for a batch.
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

    pub(super) fn said_goodbye(&mut self, reason: GoodbyeReason) {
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
