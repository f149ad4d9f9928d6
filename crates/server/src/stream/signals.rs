//! What a stream, its task and the session table share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use zklb_balance::{Offer, Usage};

use crate::state::counter::{ConnectionCounter, Leaving};
use crate::state::offer::{Movable, Progress};

/// The two halves of a stream may be polled by different tasks.
#[derive(Clone, Copy)]
pub(super) enum Half {
    Read,
    Write,
}

#[derive(Debug)]
pub(super) struct Signals {
    request: Mutex<Request>,
    counter: Arc<ConnectionCounter>,
    /// Set once the application listens for a request to leave.
    pub(super) can_leave: AtomicBool,
    /// Set while its client can be asked in its own protocol. Without either flag, no request is made.
    pub(super) is_followed: AtomicBool,
    pub(super) is_asked: AtomicBool,
    pub(super) is_cut: AtomicBool,
    opened_at: Instant,
    /// The microseconds from then until bytes last passed.
    active_after: AtomicU64,
    changed: Notify,
    /// One for each [`Half`].
    pub(super) wakers: [AtomicWaker; 2],
    /// That of a relay, which does not register again each time that it has been woken.
    pub(super) watcher: OnceLock<Waker>,
}

#[derive(Debug, Default)]
struct Request {
    progress: Progress,
    /// When its client was asked in its own protocol.
    asked_at: Option<Instant>,
    leaving: Option<Leaving>,
}

impl Signals {
    pub(super) fn new(progress: Progress, counter: Arc<ConnectionCounter>) -> Arc<Self> {
        let (can_leave, is_followed, is_asked, is_cut, active_after, changed, wakers, watcher) =
            Default::default();
        let (request, opened_at) =
            (Request { progress, ..Request::default() }.into(), Instant::now());
        Arc::new(Self {
            request,
            counter,
            can_leave,
            is_followed,
            is_asked,
            is_cut,
            opened_at,
            active_after,
            changed,
            wakers,
            watcher,
        })
    }

    pub(super) fn raise(&self, flag: &AtomicBool) {
        flag.store(true, Ordering::Release);
        self.changed.notify_waiters();
        self.wakers.iter().for_each(AtomicWaker::wake);
        self.watcher.get().into_iter().for_each(Waker::wake_by_ref);
    }

    pub(super) fn note_activity(&self, at: Instant) {
        self.active_after.store((at - self.opened_at).as_micros() as u64, Ordering::Relaxed);
    }

    /// A predecessor has asked the client to leave. Its deadline in a drain begins anew.
    pub(super) fn resume_departure(&self) {
        let asked_at = Some(Instant::now());
        *self.request.lock() = Request { progress: Progress::Open, asked_at, leaving: None };
        self.raise(&self.is_asked);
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
}

/// Wakes the tasks of both halves.
impl Wake for Signals {
    fn wake(self: Arc<Self>) {
        self.wakers.iter().for_each(AtomicWaker::wake);
    }
}

impl Movable for Signals {
    fn offer(&self, offer: Offer) -> bool {
        let (mut request, is_followed) =
            (self.request.lock(), self.is_followed.load(Ordering::Relaxed));
        if !is_followed && !self.can_leave.load(Ordering::Relaxed)
            || !request.progress.allows(offer)
        {
            return false;
        }
        let (asked_at, leaving) =
            (is_followed.then(Instant::now), Some(self.counter.mark_leaving()));
        *request = Request { progress: Progress::Open, asked_at, leaving };
        drop(request);
        self.raise(&self.is_asked);
        true
    }

    fn progress(&self) -> Progress {
        self.request.lock().progress
    }

    fn lapse(&self) {
        self.request.lock().leaving = None;
    }

    fn usage(&self, now: Instant) -> Usage {
        let (age, active_after) = (now - self.opened_at, self.active_after.load(Ordering::Relaxed));
        Usage { age, idle: age.saturating_sub(Duration::from_micros(active_after)) }
    }

    fn cut_if_asked_before(&self, then: Instant) -> bool {
        let is_overdue = self.request.lock().asked_at.take_if(|at| *at <= then).is_some();
        if is_overdue {
            self.raise(&self.is_cut);
        }
        is_overdue
    }
}
