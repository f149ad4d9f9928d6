//! What a stream shares with the task that may ask it to leave.

use std::task::Waker;

use crossbeam_utils::atomic::AtomicCell;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use zklb_balance::Usage;
use zklb_protocols::{Activity, Readiness, Urgency, WorkUnit};

#[derive(Debug)]
pub(in crate::stream) struct Signal {
    request: AtomicCell<Option<Urgency>>,
    pub(in crate::stream) activity: Activity,
    /// Set for a stream whose application listens for the request, and so takes on whatever a move costs.
    pub(in crate::stream) application: Option<CancellationToken>,
    /// Woken whenever the request is made or becomes more urgent.
    watcher: Mutex<Option<Waker>>,
}

impl Signal {
    /// The signal of a stream whose follower is at `readiness`. With a `request`, another process has asked it already.
    pub(in crate::stream) fn followed(
        readiness: Readiness,
        unit: WorkUnit,
        request: Option<Urgency>,
    ) -> Self {
        let activity = Activity::new(readiness, unit, Instant::now().into());
        Self { request: request.into(), activity, application: None, watcher: Mutex::default() }
    }

    /// The signal of a stream that an application reads and writes.
    pub(in crate::stream) fn for_application() -> Self {
        Self {
            application: Some(CancellationToken::new()),
            ..Self::followed(Readiness::Lossless, WorkUnit::Bytes, None)
        }
    }

    /// How much a move may cost, if the stream has been asked to leave.
    pub(in crate::stream) fn request(&self) -> Option<Urgency> {
        self.request.load()
    }

    pub(super) fn usage(&self, now: Instant) -> Usage {
        Usage {
            age: self.activity.age(now.into()),
            idle: self.activity.idle_time(now.into()),
            is_busy: self.activity.readiness() == Readiness::Busy,
            work: self.activity.work(now.into()).lasting,
        }
    }

    /// Whether the stream could leave now at a cost that `urgency` allows.
    pub(super) fn can_leave(&self, urgency: Urgency, may_switch: bool, now: Instant) -> bool {
        self.activity.allows_goodbye(urgency, now.into())
            || may_switch && self.activity.readiness() == Readiness::Switchable
    }

    /// Asks the stream to leave, unless that would cost more than `urgency` allows. Returns whether it has.
    pub(super) fn ask(&self, urgency: Urgency, may_switch: bool, now: Instant) -> bool {
        let can_leave = self.can_leave(urgency, may_switch, now);
        if can_leave {
            self.request.store(Some(urgency));
            self.application.iter().for_each(CancellationToken::cancel);
            self.wake();
        }
        can_leave
    }

    /// Makes a standing request more urgent.
    pub(super) fn escalate(&self, urgency: Urgency) {
        let raise = |request: Option<_>| (request? < urgency).then_some(Some(urgency));
        if self.request.fetch_update(raise).is_ok() {
            self.wake();
        }
    }

    /// Replaces any earlier waker. A request that stands already wakes this one at once.
    pub(in crate::stream) fn watch(&self, waker: Waker) {
        *self.watcher.lock() = Some(waker);
        self.request().inspect(|_| self.wake());
    }

    fn wake(&self) {
        self.watcher.lock().iter().for_each(Waker::wake_by_ref);
    }

    /// Whether a standing request has reached the client or the application, so that it cannot be taken back.
    pub(in crate::stream) fn has_been_told(&self) -> bool {
        self.application.is_some() || self.activity.readiness() == Readiness::Unable
    }

    pub(in crate::stream) fn take_back(&self) {
        self.request.store(None);
    }
}
