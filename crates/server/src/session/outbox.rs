//! What other tasks have for a session's client: pushes, a state, an offer to move, and the application's order to
//! close.
//!
//! It is not a tokio channel, because one of those costs over a kilobyte while it is empty and is
//! bounded in messages rather than bytes.

use std::mem;
use std::task::Context;

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, TryAcquireError};
use zklb_balance::Offer;
use zklb_wire::Frame;

use crate::error::PushError;
use crate::state::offer::Progress;

const QUEUE_BYTES: usize = 1 << 20;
/// The bytes that each push counts for besides its payload, so that empty pushes are bounded too.
const OVERHEAD: usize = 64;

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
}

impl Queued {
    fn push(&mut self, payload: Bytes) {
        self.bytes += payload.len() + OVERHEAD;
        self.pushes.push(payload);
    }
}

#[derive(Debug)]
pub(super) struct Outbox {
    queued: Mutex<Queued>,
    room: Semaphore,
    connection: AtomicWaker,
    closed: Notify,
}

impl Outbox {
    pub(super) fn new() -> Self {
        let room = Semaphore::new(QUEUE_BYTES);
        Self {
            queued: Mutex::default(),
            room,
            connection: AtomicWaker::new(),
            closed: Notify::new(),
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

    pub(super) fn take(&self) -> Vec<Frame> {
        let Queued { pushes, bytes, withheld, state, offer, .. } = &mut *self.queued.lock();
        // This runs for every request, and the outbox is nearly always empty.
        if pushes.is_empty() && *withheld == 0 && state.is_none() && offer.is_none() {
            return Vec::new();
        }
        let taken: usize = pushes.iter().map(|push| cost(push) as usize).sum();
        self.room.add_permits(taken + mem::take(withheld));
        *bytes = 0;
        let pushes = mem::take(pushes).into_iter();
        let state = state.take().map(Frame::State);
        let offer = offer.take().map(|Offer { level, load }| Frame::Move { level, load });
        pushes.map(Frame::Push).chain(state).chain(offer).collect()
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
