//! What ties a stream to its server: its count, and what either finds out about the other.

use std::io::ErrorKind;
use std::sync::Arc;

use tokio::time::Instant;
use zklb_balance::{HangUpDetector, StreamEvent};
use zklb_log::access::Volume;
use zklb_log::warn;
use zklb_net::KeepaliveTrigger;
use zklb_registry::Address;

use super::liveness::ServerLife;
use crate::discovery::open_streams::{SharedTransport, StreamKey};
use crate::metrics::Metric;
use crate::placement::Placer;
use crate::placement::claim::{Claim, DialKind};

/// A stream counts on its server until this is dropped.
pub struct StreamGuard {
    pub(super) claim: Claim,
    pub(super) life: Arc<ServerLife>,
    pub(super) opening: HangUpDetector,
    /// Set while it is among the connector's [open streams](crate::discovery::open_streams).
    open_key: Option<StreamKey>,
    /// Keeps the checks of its server going once the connector is dropped.
    placer: Arc<Placer>,
}

impl StreamGuard {
    pub(super) fn new(
        claim: Claim,
        transport: Option<SharedTransport>,
        life: Arc<ServerLife>,
        placer: Arc<Placer>,
    ) -> Self {
        let discovery = placer.discovery();
        // A stream that opens while ZooKeeper is out of reach may already have met another program.
        let is_evidence =
            claim.kind != DialKind::Handshake && claim.was_up && discovery.source().is_watched();
        let open_key =
            is_evidence.then(|| discovery.open_streams.insert(claim.server.clone(), transport));
        let soonest_answer = placer.soonest_answer();
        let opening = HangUpDetector::new(soonest_answer, Instant::now().into());
        Self { claim, life, opening, open_key, placer }
    }

    /// The stream is no longer open both ways.
    fn leave_open_streams(&mut self) {
        if let Some(key) = self.open_key.take() {
            self.placer.discovery().open_streams.remove(&key);
        }
    }

    /// Whether its server has been found dead.
    pub fn is_cut(&self) -> bool {
        self.life.is_dead()
    }
}

// For the relay of `zklb-sidecar`.
#[doc(hidden)]
impl StreamGuard {
    /// Its server, and whether that is a plain one.
    pub fn server(&self) -> (&Address, bool) {
        (&self.claim.server, self.claim.kind != DialKind::Handshake)
    }

    /// The name of its service, or nothing for a fixed list of servers.
    pub fn service(&self) -> &str {
        self.placer.discovery().service()
    }

    /// Counts bytes in the connector's metrics.
    pub fn count_bytes(&self, volume: Volume) {
        self.placer.metrics().record(Metric::Passed(volume));
    }

    /// Why the stream should make sure that its server is still there.
    pub fn keepalive_trigger(&self) -> KeepaliveTrigger {
        self.life.keepalive_trigger.get()
    }

    /// Takes in what has happened on the stream. Bytes are sent `at` a time before their write, and received at one
    /// after their read, so that no answer seems quicker than it was.
    pub fn note(&mut self, event: StreamEvent, at: std::time::Instant) {
        match event {
            StreamEvent::Sent => {}
            StreamEvent::Received => self.life.spoke(),
            _ => self.leave_open_streams(),
        }
        let Claim { roster, server, .. } = &self.claim;
        if self
            .opening
            .note(event, at)
            .is_some_and(|it| roster.lock().record_stream(server, it, at))
        {
            warn!(
                "{server} accepts connections and hangs up at once, as a full program does; avoiding it"
            );
        }
    }

    /// The connection to the server has failed. Returns whether that shows a doubted server to be gone.
    pub fn failed(&mut self, cause: ErrorKind) -> bool {
        self.leave_open_streams();
        let was_reset = matches!(cause, ErrorKind::ConnectionReset | ErrorKind::BrokenPipe);
        if was_reset {
            self.note(StreamEvent::Reset, Instant::now().into());
        }
        let is_severed = !was_reset && self.keepalive_trigger() != KeepaliveTrigger::None;
        if is_severed {
            self.placer.metrics().record(Metric::Severed(1));
        }
        is_severed
    }
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        self.note(StreamEvent::Closed, Instant::now().into());
    }
}
