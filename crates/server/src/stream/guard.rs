//! What ties a stream to its server: its place in the count, requests to leave, and being cut off.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::Waker;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::Notify;
use zklb_balance::Offer;
use zklb_election::Leadership;

use crate::admission::handshake::Admission;
use crate::state::State;
use crate::state::counter::Counted;
use crate::state::offer::{Movable, Progress};
use crate::state::table::TableEntry;

/// The two halves of a stream may be polled by different tasks.
#[derive(Clone, Copy)]
pub(super) enum Half {
    Read,
    Write,
}

/// What a stream, its task and the session table share.
#[derive(Debug, Default)]
struct Signals {
    progress: Mutex<Progress>,
    /// Set once the application listens for a request to leave. Until then none is made.
    can_leave: AtomicBool,
    is_asked: AtomicBool,
    is_cut: AtomicBool,
    changed: Notify,
    /// One for each [`Half`].
    wakers: [AtomicWaker; 2],
}

impl Signals {
    fn raise(&self, flag: &AtomicBool) {
        flag.store(true, Ordering::Release);
        self.changed.notify_waiters();
        self.wakers.iter().for_each(AtomicWaker::wake);
    }

    async fn wait_until(&self, condition: impl Fn(Progress) -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition(self.progress()) {
                return;
            }
            changed.await;
        }
    }
}

impl Movable for Signals {
    fn offer(&self, offer: Offer) -> bool {
        let mut progress = self.progress.lock();
        if !self.can_leave.load(Ordering::Relaxed) || !progress.allows(offer) {
            return false;
        }
        *progress = Progress::Open;
        drop(progress);
        self.raise(&self.is_asked);
        true
    }

    fn progress(&self) -> Progress {
        *self.progress.lock()
    }
}

/// A stream counts on its server until this is dropped.
#[derive(Debug)]
pub struct StreamGuard {
    counted: Option<(TableEntry, Counted)>,
    /// With its number. It is weak, because a leadership that is lost keeps the standbys waiting until it is
    /// dropped, and an application may keep a stream for any time.
    term: Option<(Weak<Leadership>, u64)>,
    signals: Arc<Signals>,
}

impl StreamGuard {
    /// A stream that is `bound` would only come back, and is asked to leave only when it must.
    pub(super) fn new(
        Admission { counted, term, at_home }: Admission,
        state: &State,
        bound: bool,
    ) -> Self {
        let progress = if bound { Progress::Declined { bound } } else { Progress::Unasked };
        let term = term.map(|term| (Arc::downgrade(&term.leadership), term.leadership.term()));
        let signals = Arc::new(Signals { progress: progress.into(), ..Signals::default() });
        Self {
            counted: Some((state.table.insert(signals.clone(), at_home), counted)),
            term,
            signals,
        }
    }

    /// Has `waker` woken when the stream is cut off and, if it `can_leave`, when it is asked to.
    pub fn watch(&self, waker: &Waker, can_leave: bool) {
        self.wake_on_cut(Half::Read, waker);
        self.signals.can_leave.store(can_leave, Ordering::Relaxed);
    }

    /// Whether no more bytes may pass. It reads the clock of an active/standby server's lease, because after a
    /// pause bytes can be ready before any timer is.
    pub fn is_cut(&self) -> bool {
        self.signals.is_cut.load(Ordering::Acquire)
            || self.term.as_ref().is_some_and(|(leadership, _)| {
                !leadership.upgrade().is_some_and(|it| it.is_leader())
            })
    }

    /// Whether the stream has been asked to leave.
    pub fn is_asked_to_leave(&self) -> bool {
        self.signals.is_asked.load(Ordering::Acquire)
    }

    /// Makes a cut that only the clock has told of known to all.
    pub(super) fn confirm_cut(&self) {
        self.signals.raise(&self.signals.is_cut);
    }

    pub(super) fn wake_on_cut(&self, half: Half, waker: &Waker) {
        self.signals.wakers[half as usize].register(waker);
    }

    pub(super) fn asked_to_leave(&self) -> impl Future<Output = ()> + Send + use<> {
        let signals = self.signals.clone();
        signals.can_leave.store(true, Ordering::Relaxed);
        async move {
            let is_cut = || signals.is_cut.load(Ordering::Acquire);
            signals
                .wait_until(|progress| {
                    progress == Progress::Open || progress.has_ended() || is_cut()
                })
                .await;
        }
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
        // The count falls first, so that the rebalancer never takes a stream for both gone and counted.
        self.counted = None;
        let end = if self.is_asked_to_leave() { Progress::Moved } else { Progress::Closed };
        *self.signals.progress.lock() = end;
        self.signals.changed.notify_waiters();
    }
}

/// The server's hold on a stream. Dropping it cuts the stream off.
pub(super) struct Supervisor(Arc<Signals>);

impl Supervisor {
    pub(super) async fn stream_dropped(&self) {
        self.0.wait_until(Progress::has_ended).await;
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if !self.0.progress().has_ended() {
            self.0.raise(&self.0.is_cut);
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
