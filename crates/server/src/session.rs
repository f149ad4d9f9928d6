//! The application's handle on a session, and the queue of pushes behind it.
//!
//! The queue is not a tokio channel, because one of those costs over a kilobyte while it is empty
//! and is bounded in messages rather than bytes.

use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Context;

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, TryAcquireError};
use zklb_wire::SessionId;

use crate::error::PushError;

const QUEUE_BYTES: usize = 1 << 20;
/// Charged on top of each payload, so that empty pushes are bounded too.
const OVERHEAD: usize = 64;

#[derive(Debug)]
struct Shared {
    id: SessionId,
    peer: SocketAddr,
    term: Option<u64>,
    max_payload: usize,
    pushes: Mutex<Vec<Bytes>>,
    room: Semaphore,
    connection: AtomicWaker,
}

/// One client's session on this server. Clone it to push from anywhere.
#[derive(Clone, Debug)]
pub struct Session(Arc<Shared>);

impl Session {
    pub(crate) fn new(
        id: SessionId,
        peer: SocketAddr,
        term: Option<u64>,
        max_payload: usize,
    ) -> (Self, Mailbox) {
        let (pushes, room) = (Mutex::default(), Semaphore::new(QUEUE_BYTES));
        let shared =
            Shared { id, peer, term, max_payload, pushes, room, connection: AtomicWaker::new() };
        let shared = Arc::new(shared);
        (Self(shared.clone()), Mailbox(shared))
    }

    /// The id that the client chose. It stays the same on every server that the session visits.
    ///
    /// A session that fails over and comes back can briefly have two handlers on one server.
    pub fn id(&self) -> SessionId {
        self.0.id
    }

    /// The client's address.
    pub fn peer(&self) -> SocketAddr {
        self.0.peer
    }

    /// On an active/standby server, the term of the leadership that admitted the session. Pass it to
    /// shared storage as a fencing token, since nothing else can stop a handler that was paused.
    pub fn term(&self) -> Option<u64> {
        self.0.term
    }

    /// Whether the session has left this server.
    pub fn is_closed(&self) -> bool {
        self.0.room.is_closed()
    }

    /// Queues `payload` for the client, waiting while 1 MiB is queued already.
    ///
    /// Pushes arrive in order, and those of a handler before its reply. They are not acknowledged,
    /// so the last ones before a connection breaks can be lost.
    pub async fn push(&self, payload: impl Into<Bytes>) -> Result<(), PushError> {
        let payload = self.check(payload.into())?;
        let room = self.0.room.acquire_many(cost(&payload)).await;
        self.enqueue(payload, room.map_err(|_| PushError::Closed)?);
        Ok(())
    }

    /// Like [`Self::push`], but fails rather than waits. Use it to broadcast, so that one slow
    /// client does not hold up the rest.
    pub fn try_push(&self, payload: impl Into<Bytes>) -> Result<(), PushError> {
        let payload = self.check(payload.into())?;
        let room = self.0.room.try_acquire_many(cost(&payload)).map_err(|error| match error {
            TryAcquireError::Closed => PushError::Closed,
            TryAcquireError::NoPermits => PushError::Full,
        })?;
        self.enqueue(payload, room);
        Ok(())
    }

    fn check(&self, payload: Bytes) -> Result<Bytes, PushError> {
        let limit = self.0.max_payload;
        if payload.len() > limit { Err(PushError::TooLarge { limit }) } else { Ok(payload) }
    }

    fn enqueue(&self, payload: Bytes, room: SemaphorePermit<'_>) {
        room.forget();
        self.0.pushes.lock().push(payload);
        self.0.connection.wake();
    }
}

/// A payload larger than the queue takes all of it.
fn cost(payload: &Bytes) -> u32 {
    (payload.len() + OVERHEAD).min(QUEUE_BYTES) as u32
}

/// The connection's end of the queue. Dropping it closes the session.
#[derive(Debug)]
pub(crate) struct Mailbox(Arc<Shared>);

impl Mailbox {
    pub(crate) fn session(&self) -> SessionId {
        self.0.id
    }

    pub(crate) fn max_payload(&self) -> usize {
        self.0.max_payload
    }

    pub(crate) fn wake_on_push(&self, cx: &Context<'_>) {
        self.0.connection.register(cx.waker());
    }

    pub(crate) fn take(&self) -> Vec<Bytes> {
        let pushes = mem::take(&mut *self.0.pushes.lock());
        self.0.room.add_permits(pushes.iter().map(|push| cost(push) as usize).sum());
        pushes
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.0.room.close();
        self.take();
    }
}
