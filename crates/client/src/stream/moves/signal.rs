//! What a stream shares with the task that may ask it to leave.

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use zklb_balance::Usage;
use zklb_protocols::{Readiness, Urgency};

#[derive(Debug)]
pub(in crate::stream) struct Signal {
    status: Mutex<Status>,
    opened_at: Instant,
    /// Set for a stream whose application listens for the request, and so takes on whatever a move costs.
    pub(in crate::stream) application: Option<CancellationToken>,
}

#[derive(Debug)]
struct Status {
    request: Option<Urgency>,
    /// What the stream's follower last reported.
    readiness: Readiness,
    /// When bytes last passed.
    active_at: Instant,
}

impl Signal {
    /// The signal of a stream whose follower is at `readiness`. With a `request`, another process has asked it already.
    pub(in crate::stream) fn followed(readiness: Readiness, request: Option<Urgency>) -> Self {
        let now = Instant::now();
        let status = Status { request, readiness, active_at: now }.into();
        Self { status, opened_at: now, application: None }
    }

    /// The signal of a stream that an application reads and writes.
    pub(in crate::stream) fn for_application() -> Self {
        Self {
            application: Some(CancellationToken::new()),
            ..Self::followed(Readiness::Lossless, None)
        }
    }

    /// How much a move may cost, if the stream has been asked to leave.
    pub(in crate::stream) fn request(&self) -> Option<Urgency> {
        self.status.lock().request
    }

    pub(in crate::stream) fn set_readiness(&self, readiness: Readiness) {
        self.status.lock().readiness = readiness;
    }

    pub(in crate::stream) fn note_activity(&self, at: Instant) {
        self.status.lock().active_at = at;
    }

    pub(super) fn usage(&self, now: Instant) -> Usage {
        let status = self.status.lock();
        let is_busy = status.readiness == Readiness::Busy;
        Usage { age: now - self.opened_at, idle: now - status.active_at, is_busy }
    }

    /// Asks the stream to leave, unless that would cost more than `urgency` allows. Returns whether it has.
    pub(super) fn ask(&self, urgency: Urgency, may_switch: bool, now: Instant) -> bool {
        let mut status = self.status.lock();
        let idle = now - status.active_at;
        let can_leave = status.readiness.allows_goodbye(urgency, idle)
            || may_switch && status.readiness == Readiness::Switchable;
        if can_leave {
            status.request = Some(urgency);
            self.application.iter().for_each(CancellationToken::cancel);
        }
        can_leave
    }

    /// Makes a standing request more urgent. Returns whether that is a change.
    pub(super) fn escalate(&self, urgency: Urgency) -> bool {
        let mut status = self.status.lock();
        let is_change = status.request.is_some_and(|request| request < urgency);
        if is_change {
            status.request = Some(urgency);
        }
        is_change
    }

    /// Whether a standing request has reached the client or the application, so that it cannot be taken back.
    pub(in crate::stream) fn has_been_told(&self) -> bool {
        self.application.is_some() || self.status.lock().readiness == Readiness::Unable
    }

    pub(in crate::stream) fn take_back(&self) {
        self.status.lock().request = None;
    }
}
