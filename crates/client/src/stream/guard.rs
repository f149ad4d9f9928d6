//! What ties a stream to its server: its place in the count, news of the server's death, and requests to leave.

use std::io::ErrorKind;
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use tokio::time::Instant;
use zklb_balance::{HangUpDetector, StreamEvent};
use zklb_log::access::Volume;
use zklb_net::KeepaliveTrigger;
use zklb_net::sys::ResetWatch;
use zklb_protocols::{Activity, Driver, Follower, Readiness, Requests, Urgency, WorkUnit};
use zklb_registry::Address;

use super::Connector;
use super::hang_ups::{self, LateResets};
use super::liveness::ServerStatus;
use super::moves::{Enrolment, Moves, Signal};
use crate::discovery::open_streams::{SharedTransport, StreamKey};
use crate::metrics::Metric;
use crate::placement::Placer;
use crate::placement::claim::{Claim, DialKind};

/// A stream counts on its server until this is dropped.
pub struct StreamGuard {
    pub(super) claim: Claim,
    pub(super) status: Arc<ServerStatus>,
    pub(super) opening: HangUpDetector,
    /// Set while it is among the connector's [open streams](crate::discovery::open_streams).
    open_key: Option<StreamKey>,
    /// Keeps the checks of its server going once the connector is dropped.
    placer: Arc<Placer>,
    moves: Arc<Moves>,
    late_resets: Arc<LateResets>,
    /// Set once the stream can be asked to leave.
    enrolment: OnceLock<Enrolment>,
    /// Cleared once the stream is no load.
    is_counted: bool,
    driver: Driver,
}

impl StreamGuard {
    pub(super) fn new(
        claim: Claim,
        transport: Option<SharedTransport>,
        connector: &Connector,
    ) -> Self {
        let placer = connector.placer.clone();
        let status = connector.liveness.of(&claim.server);
        let discovery = placer.discovery();
        // A stream that opens while ZooKeeper is out of reach may already have met another program.
        let is_evidence =
            claim.kind != DialKind::Handshake && claim.was_up && discovery.source().is_watched();
        let open_key =
            is_evidence.then(|| discovery.open_streams.insert(claim.server.clone(), transport));
        let soonest_answer = placer.soonest_answer();
        let opening = HangUpDetector::new(soonest_answer, Instant::now().into());
        Self {
            claim,
            status,
            opening,
            open_key,
            placer,
            moves: connector.moves.clone(),
            late_resets: connector.late_resets.clone(),
            enrolment: OnceLock::new(),
            is_counted: true,
            driver: Driver::default(),
        }
    }

    /// Takes in that the stream is no longer open both ways.
    pub(super) fn leave_open_streams(&mut self) {
        if let Some(key) = self.open_key.take() {
            self.placer.discovery().open_streams.remove(&key);
        }
    }

    /// Takes the stream out of its server's count, and out of those that can be asked to leave.
    fn count_out(&mut self) {
        let is_on_roster =
            self.enrolment.get().is_none_or(|it| self.moves.withdraw(&self.claim.server, it));
        if std::mem::take(&mut self.is_counted) {
            if is_on_roster {
                self.claim.roster.lock().closed(&self.claim.server, Instant::now().into());
            }
            self.claim.forget();
        }
    }

    /// Whether the stream shows that the process at its server's address is still the one that was listed.
    pub fn proves_server(&self) -> bool {
        self.open_key.is_some()
    }

    /// Whether its server has been found dead.
    pub fn is_cut(&self) -> bool {
        self.status.is_dead()
    }

    /// Lets the stream be asked to leave through `follower`, which must see all of its bytes from now on. `is_leaving`
    /// is set for a stream whose client has had a goodbye from another process.
    pub fn follow(&mut self, follower: Follower, is_leaving: bool) {
        let request = is_leaving.then_some(Urgency::Lossless);
        self.enrol(|| Signal::followed(follower.readiness(), follower.work_unit(), request));
        self.driver = Some(follower).into();
    }

    /// Has `waker` woken whenever the stream is asked to leave, in place of any earlier one. This has no effect until
    /// the stream is [followed](Self::follow) or has [reported its readiness](Self::exchange_readiness).
    pub fn watch(&self, waker: impl FnOnce() -> Waker) {
        self.enrolment.get().inspect(|it| it.signal.watch(waker()));
    }

    /// For a stream whose owner moves it without a follower: reports what a move would cost now, and returns any
    /// request for one.
    pub fn exchange_readiness(&self, readiness: Readiness) -> Option<Urgency> {
        let signal = match self.enrolment.get() {
            Some(enrolment) => &enrolment.signal,
            None if self.is_counted => {
                &self.enrol(|| Signal::followed(readiness, WorkUnit::Busy, None)).signal
            }
            None => return None,
        };
        signal.activity.set_readiness(readiness);
        signal.request()
    }

    /// For such a stream: counts `requests` as its work.
    pub fn count_requests(&self, requests: Requests, now: std::time::Instant) {
        self.activity().inspect(|it| it.count_requests(requests, now));
    }

    /// Lends out the stream's follower, while there is anything for one to do. It has been told of any request to
    /// leave.
    pub fn with_follower<T>(
        &mut self,
        now: std::time::Instant,
        work: impl FnOnce(Option<&mut Follower>) -> T,
    ) -> T {
        let Some(Enrolment { signal, .. }) = self.enrolment.get() else { return work(None) };
        let request = || signal.request();
        self.driver.drive(request, &signal.activity, &self.moves.foreign_warning, now, work)
    }

    /// How the stream has been used, if it can be asked to leave.
    pub fn activity(&self) -> Option<&Activity> {
        self.enrolment.get().map(|it| &it.signal.activity)
    }

    /// The stream's follower, while there is anything for one to do.
    pub fn follower(&self) -> Option<&Follower> {
        self.driver.follower()
    }

    /// Whether another process could go on with the stream.
    pub fn can_be_saved(&self) -> bool {
        self.driver.can_be_saved()
    }

    /// Whether the client has been told to leave.
    pub fn is_leaving(&self) -> bool {
        self.enrolment
            .get()
            .is_some_and(|it| it.signal.request().is_some() && it.signal.has_been_told())
    }

    /// Turns down a request to leave, for want of another server. It may be made again.
    pub fn stay(&self) {
        self.enrolment.get().inspect(|it| it.signal.take_back());
    }

    pub(super) fn asked_to_leave(&self) -> impl Future<Output = ()> + Send + use<> {
        let signal = &self.enrol(Signal::for_application).signal;
        signal.application.clone().unwrap_or_default().cancelled_owned()
    }

    fn enrol(&self, signal: impl FnOnce() -> Signal) -> &Enrolment {
        let mixes_roles = false;
        self.moves.start(&self.placer, mixes_roles);
        self.enrolment.get_or_init(|| self.moves.enrol(&self.claim.server, signal()))
    }

    /// Its server, and whether that is a plain one.
    pub fn server(&self) -> (&Address, bool) {
        (&self.claim.server, self.claim.kind != DialKind::Handshake)
    }

    /// The name of its service, or nothing for a fixed list of servers.
    pub fn service(&self) -> &str {
        self.placer.discovery().service()
    }

    /// Counts bytes in the connector's metrics, and toward the stream's work.
    pub fn count_bytes(&self, volume: Volume) {
        self.activity().inspect(|it| it.count_bytes(volume.total(), || Instant::now().into()));
        self.placer.metrics().record(Metric::Passed(volume));
    }

    /// Why the stream should make sure that its server is still there.
    pub fn keepalive_trigger(&self) -> KeepaliveTrigger {
        self.status.keepalive_trigger.get()
    }

    /// Takes in what has happened on the stream. Bytes are sent `at` a time before their write, and received at one
    /// after their read, so that no answer seems quicker than it was.
    pub fn note(&mut self, event: StreamEvent, at: std::time::Instant) {
        if let Some(enrolment) = self.enrolment.get() {
            enrolment.signal.activity.note_bytes(at);
        }
        match event {
            StreamEvent::Sent => {}
            StreamEvent::Received => self.status.note_input(),
            _ => self.leave_open_streams(),
        }
        let Claim { roster, server, .. } = &self.claim;
        hang_ups::note(&mut self.opening, event, at, roster, server);
        if matches!(event, StreamEvent::ServerEnded | StreamEvent::Closed) {
            self.count_out();
        }
    }

    /// Takes in the bytes that have come with the welcome.
    pub(super) fn note_greeting(&mut self, greeting: &[u8]) {
        if !greeting.is_empty() {
            self.note(StreamEvent::Received, Instant::now().into());
        }
    }

    /// Takes in that the stream is about to be closed. If a reset may yet show its server to have hung up, this calls
    /// `watch` for the connection, and leaves the verdict for later.
    pub fn before_close(&mut self, watch: impl FnOnce() -> Option<ResetWatch>) {
        self.late_resets.offer(&mut self.opening, &self.claim, watch, Instant::now().into());
    }

    /// Takes in that the connection to the server has failed. Returns whether that shows a server which has left the
    /// directory to be dead.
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
