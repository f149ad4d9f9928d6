//! What ties a stream to its server: its place in the count, requests to leave, and being cut off.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;

use zklb_election::Leadership;
use zklb_log::access::{Ending, Volume};
use zklb_protocols::{Activity, Driver, Follower, Readiness};

use super::adoption::StreamStatus;
use super::signals::{Half, Signals};
use crate::admission::handshake::Admission;
use crate::state::State;
use crate::state::offer::{Movable, Progress};
use crate::state::table::TableEntry;

/// Keeps a stream counted on its server until it is dropped, and tells its holder when the stream should leave or is
/// cut off. It can be used outside tokio.
#[derive(Debug)]
pub struct StreamGuard {
    entry: TableEntry,
    /// The leadership that admitted the stream, and its term. The reference is weak, because the standbys wait until a
    /// lost leadership is dropped, and an application may keep a stream for any time.
    term: Option<(Weak<Leadership>, u64)>,
    signals: Arc<Signals>,
    driver: Driver,
    /// Set once the server has ended its output, with whether the client has sent anything since.
    sent_since_half_close: Option<bool>,
}

impl StreamGuard {
    /// `bound` says that the client would only come back, so that it is asked to leave only when it must.
    pub(super) fn new(admission: Admission, state: &Arc<State>, bound: bool) -> Self {
        let now = tokio::time::Instant::now().into();
        let follower =
            state.config.stream_protocol.and_then(|protocol| Follower::new(protocol, now));
        Self::following(follower, admission, state, bound)
    }

    pub(super) fn following(
        follower: Option<Follower>,
        Admission { counted, term, prefers_zone }: Admission,
        state: &Arc<State>,
        bound: bool,
    ) -> Self {
        let term = term.map(|term| (Arc::downgrade(&term.leadership), term.leadership.term()));
        let signals = Signals::new(state.clone(), counted, bound);
        Self {
            entry: state.table.insert(signals.clone(), prefers_zone),
            term,
            signals,
            driver: follower.into(),
            sent_since_half_close: None,
        }
    }

    /// Whether a successor could go on with the stream. It could not finish the last steps of a move.
    pub fn can_be_saved(&self) -> bool {
        self.driver.can_be_saved()
    }

    /// What a successor needs in order to [adopt](crate::extension::ServerHandle::adopt) the stream, if it
    /// [can be saved](Self::can_be_saved).
    pub fn status(&self) -> Option<StreamStatus> {
        let follower = match self.driver.follower() {
            Some(follower) => Some(follower.save()?),
            None => None,
        };
        Some(StreamStatus {
            is_bound: self.signals.is_bound,
            prefers_zone: self.entry.prefers_zone,
            is_asked: self.is_asked_to_leave(),
            follower,
        })
    }

    pub(super) fn resume_departure(&self) {
        self.signals.resume_departure();
    }

    /// Has `waker` woken whenever the stream is asked to leave or is cut off. It replaces any earlier one.
    pub fn watch(&self, waker: &Waker) {
        *self.signals.watcher.lock() = Some(waker.clone());
    }

    /// Whether the stream has been cut off, so that no more bytes may pass. On an active/standby server this checks the
    /// lease against the clock, because after the process has been paused, bytes can be ready before any timer has
    /// fired.
    pub fn is_cut(&self) -> bool {
        self.signals.is_cut.load(Ordering::Acquire)
            || self.term.as_ref().is_some_and(|(leadership, _)| {
                !leadership.upgrade().is_some_and(|it| it.is_leader())
            })
    }

    /// Why the holder must reset the stream, if it must. Either the stream has been cut off, or it should leave and has
    /// no protocol in which to tell its client.
    pub fn cause_to_reset(&self) -> Option<Ending> {
        if self.is_cut() {
            return Some(match self.term {
                _ if self.signals.is_closed_as_down.load(Ordering::Relaxed) => Ending::ServerDead,
                Some(_) => Ending::TermEnded,
                None => Ending::DrainTimeout,
            });
        }
        (self.is_asked_to_leave() && self.signals.holder_ends_it.load(Ordering::Relaxed))
            .then_some(Ending::Shed)
    }

    /// Whether the server has asked the stream to leave.
    pub fn is_asked_to_leave(&self) -> bool {
        self.signals.is_asked.load(Ordering::Acquire)
    }

    /// Whether the request to leave has reached the client, or the holder that is to pass it on.
    pub fn has_been_told(&self) -> bool {
        self.is_asked_to_leave() && self.signals.activity.readiness() == Readiness::Unable
    }

    /// Notes that the server has ended its output. The stream is no load from then on.
    pub fn note_server_ended(&mut self) {
        if self.sent_since_half_close.is_none() {
            self.sent_since_half_close = Some(false);
            self.signals.set_half_closed(false);
        }
    }

    /// Notes that the client has sent bytes. If the server has ended its output, a drain then waits for the stream
    /// again.
    pub fn note_client_sent(&mut self) {
        if self.sent_since_half_close == Some(false) {
            self.sent_since_half_close = Some(true);
            self.signals.set_half_closed(true);
        }
    }

    /// Notes that bytes have passed, in either direction. Among streams of like work, those that have been idle longest
    /// are asked to leave first.
    pub fn note_activity(&self, at: Instant) {
        self.signals.activity.note_bytes(at);
    }

    /// Counts bytes toward the server's traffic, and toward the stream's work.
    pub fn count_bytes(&self, volume: Volume) {
        self.signals.activity.count_bytes(volume.total(), || tokio::time::Instant::now().into());
        self.signals.state.count_bytes(volume);
    }

    /// How the stream has been used.
    pub fn activity(&self) -> &Activity {
        &self.signals.activity
    }

    /// The name of the server's service, which is empty without ZooKeeper.
    pub fn service(&self) -> &str {
        self.signals.state.service()
    }

    /// Calls `work` with the state machine of the stream's protocol, through which the holder must pass all bytes. It
    /// gets `None` if the server has no protocol, or the machine has nothing more to do.
    pub fn with_follower<T>(
        &mut self,
        now: Instant,
        work: impl FnOnce(Option<&mut Follower>) -> T,
    ) -> T {
        let signals = &self.signals;
        let request = || signals.is_asked.load(Ordering::Acquire).then(|| signals.urgency());
        self.driver.drive(request, &signals.activity, &signals.state.foreign_warning, now, work)
    }

    pub(super) fn has_follower(&self) -> bool {
        self.driver.follower().is_some()
    }

    /// A waker that wakes both the reading and the writing task.
    pub(super) fn waker_of_both(&self) -> Waker {
        self.signals.clone().into()
    }

    /// Marks the stream as cut off and wakes its tasks. It is needed when only the lease's clock has shown the cut.
    pub(super) fn confirm_cut(&self) {
        self.signals.set_and_wake(&self.signals.is_cut);
    }

    pub(super) fn wake_on_cut(&self, half: Half, waker: &Waker) {
        self.signals.wakers[half as usize].register(waker);
    }

    pub(super) fn asked_to_leave(&self) -> impl Future<Output = ()> + Send + use<> {
        let signals = self.signals.clone();
        signals.holder_ends_it.store(true, Ordering::Relaxed);
        async move {
            let is_cut = || signals.is_cut.load(Ordering::Acquire);
            signals
                .wait_until(|progress| {
                    progress == Progress::Open || progress.has_ended() || is_cut()
                })
                .await;
        }
    }

    pub(super) fn wake(&self, half: Half) {
        self.signals.wakers[half as usize].wake();
    }

    pub(super) fn term(&self) -> Option<u64> {
        self.term.as_ref().map(|(_, number)| *number)
    }

    pub(super) fn supervisor(&self) -> Supervisor {
        Supervisor(self.signals.clone())
    }

    pub(super) fn cut_flag(&self) -> CutFlag {
        CutFlag(self.signals.clone())
    }
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        let end = if self.is_asked_to_leave() { Progress::Moved } else { Progress::Closed };
        self.signals.end(end);
    }
}

/// Held by the stream's task on the server. Dropping it before the stream has ended cuts the stream off.
pub(super) struct Supervisor(Arc<Signals>);

impl Supervisor {
    pub(super) async fn stream_dropped(&self) {
        self.0.wait_until(Progress::has_ended).await;
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if !self.0.progress().has_ended() {
            self.0.set_and_wake(&self.0.is_cut);
        }
    }
}

/// Tells whether a stream was cut off, also once its guard is gone.
#[derive(Debug)]
pub(super) struct CutFlag(Arc<Signals>);

impl CutFlag {
    pub(super) fn is_set(&self) -> bool {
        self.0.is_cut.load(Ordering::Acquire)
    }
}
