//! The state that a stream's guard, its task and the rebalancer share: requests to leave, and being cut off.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use zklb_balance::Offer;
use zklb_protocols::{Activity, Readiness, Urgency};

use crate::builder::Shedding;
use crate::state::State;
use crate::state::counter::{Counted, Leaving, Standing};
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
    /// Set along with `is_cut`, if the cause is that the program is down.
    pub(super) is_closed_as_down: AtomicBool,
    pub(super) activity: Activity,
    changed: Notify,
    /// One for each [`Half`].
    pub(super) wakers: [AtomicWaker; 2],
    /// The waker of a holder outside tokio. Unlike `wakers`, it stays registered after it has been woken.
    pub(super) watcher: Mutex<Option<Waker>>,
}

#[derive(Debug)]
struct Request {
    progress: Progress,
    leaving: Option<Leaving>,
    /// `None` once the stream has ended.
    counted: Option<Counted>,
}

impl Request {
    /// Gives the stream the standing `new`, if it has `old`.
    fn change_standing(&mut self, old: Standing, new: Standing) {
        if let Some(counted) = self.counted.as_mut().filter(|it| it.standing() == old) {
            counted.set_standing(new);
        }
    }
}

/// Leaves out the server's state, whose table refers back to this.
impl std::fmt::Debug for Signals {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Signals").field("request", &self.request).finish_non_exhaustive()
    }
}

impl Signals {
    pub(super) fn new(state: Arc<State>, counted: Counted, is_bound: bool) -> Arc<Self> {
        let request =
            Request { progress: unasked(is_bound), leaving: None, counted: Some(counted) };
        Arc::new(Self {
            request: request.into(),
            is_bound,
            holder_ends_it: AtomicBool::new(state.config.shedding == Shedding::Reset),
            is_asked: AtomicBool::new(false),
            is_cut: AtomicBool::new(false),
            is_closed_as_down: AtomicBool::new(false),
            activity: Activity::new(Readiness::Unable, state.work_unit(), Instant::now().into()),
            changed: Notify::new(),
            wakers: Default::default(),
            watcher: Mutex::default(),
            state,
        })
    }

    fn can_leave(&self, request: &Request, offer: Offer, urgency: Urgency) -> bool {
        let can_be_told = self.holder_ends_it.load(Ordering::Relaxed)
            || self.activity.allows_goodbye(urgency, Instant::now().into());
        let is_load = request.counted.as_ref().is_some_and(|it| it.standing() == Standing::Load);
        can_be_told && is_load && request.progress.allows(offer)
    }

    pub(super) fn set_and_wake(&self, flag: &AtomicBool) {
        flag.store(true, Ordering::Release);
        self.changed.notify_waiters();
        self.wakers.iter().for_each(AtomicWaker::wake);
        self.watcher.lock().iter().for_each(Waker::wake_by_ref);
    }

    /// What a move may cost the client now. Only a drain or the user's consent lets it cost anything.
    pub(super) fn urgency(&self) -> Urgency {
        self.state.directives().borrow().urgency(self.state.config.rebalances_streams)
    }

    /// Marks an adopted stream whose client the predecessor has already asked to leave.
    pub(super) fn resume_departure(&self) {
        let mut request = self.request.lock();
        request.progress = Progress::Open;
        request.change_standing(Standing::Load, Standing::Straggler);
        drop(request);
        self.set_and_wake(&self.is_asked);
    }

    /// Takes the stream out of the count, because its server has ended its output. It is a straggler while its client
    /// `is_sending`, since the server may be reading that.
    pub(super) fn set_half_closed(&self, is_sending: bool) {
        let mut request = self.request.lock();
        request.leaving = None;
        if let Some(counted) = &mut request.counted {
            counted.set_standing(if is_sending {
                Standing::Straggler
            } else {
                Standing::HalfClosed
            });
        }
    }

    /// The count falls under the same lock, so that the rebalancer never takes a stream for both gone and counted.
    pub(super) fn end(&self, progress: Progress) {
        *self.request.lock() = Request { progress, leaving: None, counted: None };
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
    fn allows(&self, offer: Offer) -> bool {
        let urgency = self.urgency();
        self.can_leave(&self.request.lock(), offer, urgency)
    }

    fn offer(&self, offer: Offer) -> bool {
        let urgency = self.urgency();
        let mut request = self.request.lock();
        if !self.can_leave(&request, offer, urgency) {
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

    fn activity(&self) -> &Activity {
        &self.activity
    }

    fn close(&self) {
        self.is_closed_as_down.store(true, Ordering::Relaxed);
        self.set_and_wake(&self.is_cut);
    }

    /// Outside a drain, this withdraws a request that has reached neither the client nor the application. A stream that
    /// has heard it and stays beyond its offer's time, as for a long call, gets no new calls, and so is no load.
    fn reconsider(&self) {
        let is_draining = self.state.directives().borrow().is_draining();
        let mut request = self.request.lock();
        if request.progress != Progress::Open {
            return;
        }
        let is_heard = self.activity.readiness() == Readiness::Unable
            || self.holder_ends_it.load(Ordering::Relaxed);
        if is_heard && request.leaving.is_none() {
            request.change_standing(Standing::Load, Standing::Straggler);
        }
        if is_draining || is_heard {
            drop(request);
            self.set_and_wake(&self.is_asked);
        } else {
            request.progress = unasked(self.is_bound);
            request.leaving = None;
            request.change_standing(Standing::Straggler, Standing::Load);
            self.is_asked.store(false, Ordering::Release);
        }
    }
}
