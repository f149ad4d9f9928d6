//! What other tasks have for a session's client: pushes, a state, and an offer to move.
//!
//! It is not a tokio channel, because one of those costs over a kilobyte while it is empty and is
//! bounded in messages rather than bytes.

use std::mem;
use std::task::Context;

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, TryAcquireError};
use zklb_balance::Offer;
use zklb_wire::Frame;

use crate::error::PushError;

const QUEUE_BYTES: usize = 1 << 20;
/// Charged on top of each payload, so that empty pushes are bounded too.
const OVERHEAD: usize = 64;

/// What has become of the latest offer, or of the session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Progress {
    #[default]
    Unasked,
    Open,
    Declined {
        bound: bool,
    },
    Moved,
    Closed,
}

#[derive(Debug, Default)]
struct Outbox {
    pushes: Vec<Bytes>,
    state: Option<Bytes>,
    offer: Option<Offer>,
    progress: Progress,
}

impl Outbox {
    fn is_closed(&self) -> bool {
        matches!(self.progress, Progress::Moved | Progress::Closed)
    }
}

#[derive(Debug)]
pub(crate) struct Mail {
    outbox: Mutex<Outbox>,
    room: Semaphore,
    connection: AtomicWaker,
}

impl Mail {
    pub(crate) fn new() -> Self {
        let room = Semaphore::new(QUEUE_BYTES);
        Self { outbox: Mutex::default(), room, connection: AtomicWaker::new() }
    }

    pub(crate) async fn push(&self, payload: Bytes) -> Result<(), PushError> {
        self.room.acquire_many(cost(&payload)).await.map_err(|_| PushError::Closed)?.forget();
        self.post(|outbox| outbox.pushes.push(payload))
    }

    pub(crate) fn try_push(&self, payload: Bytes) -> Result<(), PushError> {
        match self.room.try_acquire_many(cost(&payload)) {
            Ok(room) => room.forget(),
            Err(TryAcquireError::Closed) => return Err(PushError::Closed),
            Err(TryAcquireError::NoPermits) => return Err(PushError::Full),
        }
        self.post(|outbox| outbox.pushes.push(payload))
    }

    pub(crate) fn leave_state(&self, state: Bytes) -> Result<(), PushError> {
        self.post(|outbox| outbox.state = Some(state))
    }

    /// Returns false if the session has yet to answer the last offer, has left, or is bound to this
    /// server and need not go.
    pub(crate) fn offer(&self, offer: Offer) -> bool {
        let make = |outbox: &mut Outbox| {
            (outbox.offer, outbox.progress) = (Some(offer), Progress::Open);
        };
        let may_ask = match self.progress() {
            Progress::Open => false,
            Progress::Declined { bound: true } => offer == Offer::ANYWHERE,
            _ => true,
        };
        may_ask && self.post(make).is_ok()
    }

    pub(crate) fn declined(&self, bound: bool) {
        self.outbox.lock().progress = Progress::Declined { bound };
    }

    pub(crate) fn progress(&self) -> Progress {
        self.outbox.lock().progress
    }

    pub(crate) fn wake_on_post(&self, cx: &Context<'_>) {
        self.connection.register(cx.waker());
    }

    pub(crate) fn take(&self) -> Vec<Frame> {
        let Outbox { pushes, state, offer, .. } = &mut *self.outbox.lock();
        // Every request looks, and nearly always finds nothing.
        if pushes.is_empty() && state.is_none() && offer.is_none() {
            return Vec::new();
        }
        self.room.add_permits(pushes.iter().map(|push| cost(push) as usize).sum());
        let (pushes, state) = (mem::take(pushes).into_iter(), state.take().map(Frame::State));
        let offer = offer.take().map(|Offer { level, load }| Frame::Move { level, load });
        pushes.map(Frame::Push).chain(state).chain(offer).collect()
    }

    /// Accepts nothing more, so that one more [`Self::take`] gets all that ever was accepted.
    pub(crate) fn close(&self, end: Progress) {
        let mut outbox = self.outbox.lock();
        if !outbox.is_closed() {
            (outbox.offer, outbox.progress) = (None, end);
            self.room.close();
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.room.is_closed()
    }

    fn post(&self, change: impl FnOnce(&mut Outbox)) -> Result<(), PushError> {
        match &mut *self.outbox.lock() {
            outbox if outbox.is_closed() => return Err(PushError::Closed),
            outbox => change(outbox),
        }
        self.connection.wake();
        Ok(())
    }
}

/// A payload larger than the queue takes all of it.
fn cost(payload: &Bytes) -> u32 {
    (payload.len() + OVERHEAD).min(QUEUE_BYTES) as u32
}
