//! What other tasks have for a session's client: pushes, a state, an offer to move, the application's order to
//! close, and the news that the session's key has gone.
//!
//! It is not a tokio channel, because one of those costs over a kilobyte while it is empty and is
//! bounded in messages rather than bytes.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Context;

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, TryAcquireError};
use zklb_balance::Offer;
use zklb_wire::{Frame, GoodbyeReason};

use crate::error::PushError;
use crate::state::offer::Progress;

pub(crate) const QUEUE_BYTES: usize = 1 << 20;
/// The bytes that each push counts for besides its payload, so that empty pushes are bounded too.
pub(crate) const OVERHEAD: usize = 64;

#[derive(Debug, Default)]
struct Queued {
    pushes: Vec<Bytes>,
    /// The size of the pushes.
    bytes: usize,
    /// The room that has been taken out of the queue while memory is short. It is given back when the pushes are taken.
    withheld: usize,
    state: Option<Bytes>,
    offer: Option<Offer>,
    progress: Progress,
    /// What the application said as it closed the session.
    close_message: Option<Box<str>>,
    /// Set if a push of the session's key has been left out. The rest are too, until the client is told to catch up.
    has_gap: bool,
    dismissal: Option<Box<Dismissal>>,
}

/// Why a session must leave with its key.
#[derive(Clone, Debug)]
pub(crate) enum Dismissal {
    /// The key has moved, as this [`Frame::Follow`] says.
    Follow(Frame),
    /// The key has no owner any more.
    Goodbye(GoodbyeReason, &'static str),
}

impl Queued {
    fn push(&mut self, payload: Bytes) {
        self.bytes += payload.len() + OVERHEAD;
        self.pushes.push(payload);
    }
}

#[derive(Debug)]
pub(crate) struct Outbox {
    queued: Mutex<Queued>,
    room: Semaphore,
    connection: AtomicWaker,
    closed: Notify,
    is_dismissed: AtomicBool,
}

impl Outbox {
    pub(super) fn new() -> Self {
        let room = Semaphore::new(QUEUE_BYTES);
        Self {
            queued: Mutex::default(),
            room,
            connection: AtomicWaker::new(),
            closed: Notify::new(),
            is_dismissed: AtomicBool::new(false),
        }
    }

    pub(super) async fn push(&self, payload: Bytes) -> Result<(), PushError> {
        self.room.acquire_many(cost(&payload)).await.map_err(|_| PushError::Closed)?.forget();
        self.post(|queued| queued.push(payload))
    }

    pub(super) fn try_push(&self, payload: Bytes) -> Result<(), PushError> {
        match self.room.try_acquire_many(cost(&payload)) {
            Ok(room) => room.forget(),
            Err(TryAcquireError::Closed) => return Err(PushError::Closed),
            Err(TryAcquireError::NoPermits) => return Err(PushError::Full),
        }
        self.post(|queued| queued.push(payload))
    }

    /// Queues a push of the session's key. If there is no room, the client is told to catch up instead.
    pub(crate) fn push_or_skip(&self, payload: Bytes) {
        let room = self.room.try_acquire_many(cost(&payload));
        let _ = self.post(|queued| match room {
            Ok(room) if !queued.has_gap => {
                room.forget();
                queued.push(payload);
            }
            _ => queued.has_gap = true,
        });
    }

    /// Has the client told to catch up.
    pub(crate) fn note_gap(&self) {
        let _ = self.post(|queued| queued.has_gap = true);
    }

    pub(crate) fn forget_gap(&self) {
        self.queued.lock().has_gap = false;
    }

    /// Has the session say goodbye as soon as no request runs.
    pub(crate) fn dismiss(&self, dismissal: Dismissal) {
        let _ = self.post(|queued| {
            queued.dismissal = Some(dismissal.into());
            self.is_dismissed.store(true, Ordering::Release);
        });
    }

    pub(crate) fn dismissal(&self) -> Option<Dismissal> {
        let is_dismissed = self.is_dismissed.load(Ordering::Acquire);
        is_dismissed.then(|| self.queued.lock().dismissal.as_deref().cloned())?
    }

    /// Has the session's task look again at whether it may begin requests.
    pub(crate) fn wake(&self) {
        self.connection.wake();
    }

    pub(super) fn leave_state(&self, state: Bytes) -> Result<(), PushError> {
        self.post(|queued| queued.state = Some(state))
    }

    /// Queues an offer to move. Returns false if the session is closed.
    pub(super) fn offer(&self, offer: Offer) -> bool {
        let make = |queued: &mut Queued| {
            queued.offer = Some(offer);
            queued.progress = Progress::Open;
        };
        self.post(make).is_ok()
    }

    pub(super) fn declined(&self, bound: bool) {
        let progress = &mut self.queued.lock().progress;
        if !progress.has_ended() {
            *progress = Progress::Declined { bound };
        }
    }

    pub(super) fn progress(&self) -> Progress {
        self.queued.lock().progress
    }

    pub(super) fn wake_on_post(&self, cx: &Context<'_>) {
        self.connection.register(cx.waker());
    }

    /// The size of the pushes that wait to be taken. If memory `is_short`, no more are accepted until they have been.
    pub(super) fn backlog(&self, is_short: bool) -> usize {
        let mut queued = self.queued.lock();
        if is_short {
            queued.withheld += self.room.forget_permits(QUEUE_BYTES);
        }
        queued.bytes
    }

    pub(crate) fn take(&self) -> Vec<Frame> {
        let Queued { pushes, bytes, withheld, state, offer, has_gap, .. } =
            &mut *self.queued.lock();
        // This runs for every request, and the outbox is nearly always empty.
        if pushes.is_empty() && *withheld == 0 && state.is_none() && offer.is_none() && !*has_gap {
            return Vec::new();
        }
        let taken: usize = pushes.iter().map(|push| cost(push) as usize).sum();
        self.room.add_permits(taken + mem::take(withheld));
        *bytes = 0;
        let pushes = mem::take(pushes).into_iter();
        let state = state.take().map(Frame::State);
        let offer = offer.take().map(|Offer { level, load }| Frame::Move { level, load });
        let catch_up = mem::take(has_gap).then_some(Frame::CatchUp);
        pushes.map(Frame::Push).chain(catch_up).chain(state).chain(offer).collect()
    }

    /// Accepts nothing more, so that one more [`Self::take`] gets all that ever was accepted.
    pub(super) fn close(&self, end: Progress) {
        let mut queued = self.queued.lock();
        if !queued.progress.has_ended() {
            queued.offer = None;
            queued.progress = end;
            self.room.close();
            self.closed.notify_waiters();
        }
    }

    /// Closes the session at the application's request. Returns false if it is closed already.
    pub(super) fn close_by_application(&self, message: &str) -> bool {
        let is_open =
            self.post(|queued| _ = queued.close_message.get_or_insert(message.into())).is_ok();
        if is_open {
            self.close(Progress::Closed);
            self.connection.wake();
        }
        is_open
    }

    pub(super) fn close_message(&self) -> Option<String> {
        self.queued.lock().close_message.as_deref().map(String::from)
    }

    pub(super) async fn closed(&self) {
        let closed = self.closed.notified();
        if !self.is_closed() {
            closed.await;
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.room.is_closed()
    }

    fn post(&self, change: impl FnOnce(&mut Queued)) -> Result<(), PushError> {
        match &mut *self.queued.lock() {
            queued if queued.progress.has_ended() => return Err(PushError::Closed),
            queued => change(queued),
        }
        self.connection.wake();
        Ok(())
    }
}

/// The room that a push takes. A payload that is larger than the queue takes all of it.
fn cost(payload: &Bytes) -> u32 {
    (payload.len() + OVERHEAD).min(QUEUE_BYTES) as u32
}
