//! The state that a stream's guard, its task and the rebalancer share: requests to leave, and being cut off.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use zklb_balance::{Offer, Usage};
use zklb_protocols::{Readiness, Urgency};

use crate::builder::Shedding;
use crate::state::State;
use crate::state::counter::Leaving;
use crate::state::offer::{Movable, Progress};

/// The two halves of a stream may be polled by different tasks.
#[derive(Clone, Copy)]
pub(super) enum Half {
    Read,
    Write,
}

pub(super) struct Signals {
    pub(super) state: Arc<State>,
    request: Mutex<Request>,
    /// Whether the client would only come back, so that it is asked to leave only when it must.
    pub(super) is_bound: bool,
    /// Set if the stream's holder ends it when asked, and so accepts what a move costs. Otherwise only the follower can
    /// ask the client to leave.
    pub(super) holder_ends_it: AtomicBool,
    pub(super) is_asked: AtomicBool,
    pub(super) is_cut: AtomicBool,
    opened_at: Instant,
    /// The microseconds from `opened_at` until bytes last passed.
    active_after: AtomicU64,
    changed: Notify,
    /// One for each [`Half`].
    pub(super) wakers: [AtomicWaker; 2],
    /// The waker of a holder outside tokio. Unlike `wakers`, it stays registered after it has been woken.
    pub(super) watcher: OnceLock<Waker>,
}

#[derive(Debug, Default)]
struct Request {
    progress: Progress,
    /// What the stream's follower last reported.
    readiness: Readiness,
    leaving: Option<Leaving>,
}

/// Leaves out the server's state, whose table refers back to this.
impl std::fmt::Debug for Signals {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Signals").field("request", &self.request).finish_non_exhaustive()
    }
}

impl Signals {
    pub(super) fn new(state: Arc<State>, is_bound: bool) -> Arc<Self> {
        Arc::new(Self {
            request: Mutex::new(Request { progress: unasked(is_bound), ..Request::default() }),
            is_bound,
            holder_ends_it: AtomicBool::new(state.config.shedding == Shedding::Reset),
            is_asked: AtomicBool::new(false),
            is_cut: AtomicBool::new(false),
            opened_at: Instant::now(),
            active_after: AtomicU64::new(0),
            changed: Notify::new(),
            wakers: Default::default(),
            watcher: OnceLock::new(),
            state,
        })
    }

    pub(super) fn set_and_wake(&self, flag: &AtomicBool) {
        flag.store(true, Ordering::Release);
        self.changed.notify_waiters();
        self.wakers.iter().for_each(AtomicWaker::wake);
        self.watcher.get().into_iter().for_each(Waker::wake_by_ref);
    }

    pub(super) fn note_activity(&self, at: Instant) {
        self.active_after.store((at - self.opened_at).as_micros() as u64, Ordering::Relaxed);
    }

    pub(super) fn set_readiness(&self, readiness: Readiness) {
        self.request.lock().readiness = readiness;
    }

    /// What a move may cost the client now. Only a drain or the user's consent lets it cost anything.
    pub(super) fn urgency(&self) -> Urgency {
        self.state.directives().borrow().urgency(self.state.config.rebalances_streams)
    }

    /// Marks an adopted stream whose client the predecessor has already asked to leave.
    pub(super) fn resume_departure(&self) {
        self.request.lock().progress = Progress::Open;
        self.set_and_wake(&self.is_asked);
    }

    pub(super) fn end(&self, progress: Progress) {
        *self.request.lock() = Request { progress, ..Request::default() };
        self.changed.notify_waiters();
    }

    pub(super) async fn wait_until(&self, condition: impl Fn(Progress) -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition(self.progress()) {
                return;
            }
            changed.await;
        }
    }

    fn idle_time(&self, now: Instant) -> Duration {
        let active_after = Duration::from_micros(self.active_after.load(Ordering::Relaxed));
        (now - self.opened_at).saturating_sub(active_after)
    }
}

fn unasked(is_bound: bool) -> Progress {
    if is_bound { Progress::Declined { bound: true } } else { Progress::Unasked }
}

/// Wakes the tasks of both halves.
impl Wake for Signals {
    fn wake(self: Arc<Self>) {
        self.wakers.iter().for_each(AtomicWaker::wake);
    }
}

impl Movable for Signals {
    fn offer(&self, offer: Offer) -> bool {
        let urgency = self.urgency();
        let mut request = self.request.lock();
        let can_leave = self.holder_ends_it.load(Ordering::Relaxed)
            || request.readiness.allows_goodbye(urgency, self.idle_time(Instant::now()));
        if !can_leave || !request.progress.allows(offer) {
            return false;
        }
        request.progress = Progress::Open;
        request.leaving = Some(self.state.counter.mark_leaving());
        drop(request);
        self.set_and_wake(&self.is_asked);
        true
    }

    fn progress(&self) -> Progress {
        self.request.lock().progress
    }

    fn expire(&self) {
        self.request.lock().leaving = None;
        self.reconsider();
    }

    fn usage(&self, now: Instant) -> Usage {
        let is_busy = self.request.lock().readiness == Readiness::Busy;
        Usage { age: now - self.opened_at, idle: self.idle_time(now), is_busy }
    }

    /// Outside a drain, this withdraws a request that has reached neither the client nor the application.
    fn reconsider(&self) {
        let is_draining = self.state.directives().borrow().is_draining();
        let mut request = self.request.lock();
        if request.progress != Progress::Open {
            return;
        }
        let is_heard =
            request.readiness == Readiness::Unable || self.holder_ends_it.load(Ordering::Relaxed);
        if is_draining || is_heard {
            drop(request);
            self.set_and_wake(&self.is_asked);
        } else {
            request.progress = unasked(self.is_bound);
            request.leaving = None;
            self.is_asked.store(false, Ordering::Release);
        }
    }
}
