//! The application's handle on a session.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use zklb_registry::Address;
use zklb_wire::SessionId;

use crate::calls::Call;
use crate::error::CallError;

/// Unanswered requests take slots of this size, at least one each: 1,024 small ones, or 16 MiB.
const SLOT_BYTES: usize = 16 * 1024;
const SLOTS: usize = 1024;

/// A payload, and whether it is safe to run twice. Anything that converts to [`Bytes`] converts to
/// a request that is not.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) payload: Bytes,
    pub(crate) idempotent: bool,
}

impl Request {
    /// A request that is sent again if its server is lost before replying.
    ///
    /// A frozen server that resumes may still run it, even after the retry and later requests.
    pub fn idempotent(payload: impl Into<Bytes>) -> Self {
        Self { payload: payload.into(), idempotent: true }
    }
}

impl<T: Into<Bytes>> From<T> for Request {
    fn from(payload: T) -> Self {
        Self { payload: payload.into(), idempotent: false }
    }
}

pub(crate) enum Command {
    Call(Call),
    Close,
}

/// A long-lived session, which moves when its server asks it to, and finds a new server whenever it
/// loses one.
///
/// Requests run in the order in which they are sent. Share it between tasks with an `Arc`. Dropping
/// it closes it, once no [`Reply`] is left.
#[derive(Debug)]
pub struct Session {
    id: SessionId,
    /// Bounded by `slots`.
    commands: mpsc::UnboundedSender<Command>,
    slots: Arc<Semaphore>,
    server: watch::Receiver<Option<Address>>,
}

impl Session {
    pub(crate) fn new(
        id: SessionId,
        commands: mpsc::UnboundedSender<Command>,
        server: watch::Receiver<Option<Address>>,
    ) -> Self {
        Self { id, commands, slots: Arc::new(Semaphore::new(SLOTS)), server }
    }

    /// The id that every server of this session sees.
    pub fn id(&self) -> SessionId {
        self.id
    }

    /// The server that it is on, unless it is between two.
    pub fn server(&self) -> Option<Address> {
        self.server.borrow().clone()
    }

    /// Sends a request and waits for its reply, however long a live server's handler takes.
    ///
    /// Cancelling does not recall a request that has been written, but it is not sent again.
    pub async fn call(&self, request: impl Into<Request>) -> Result<Bytes, CallError> {
        self.send(request).await.await
    }

    /// Sends a request without waiting for its reply, so that many can be under way.
    ///
    /// It waits only while 1,024 requests or 16 MiB are unanswered.
    ///
    /// ```
    /// # async fn example(session: zklb_client::Session) -> Result<(), zklb_client::CallError> {
    /// let (first, second) = (session.send("one").await, session.send("two").await);
    /// println!("{:?} {:?}", first.await?, second.await?);
    /// # Ok(()) }
    /// ```
    pub async fn send(&self, request: impl Into<Request>) -> Reply {
        let request = request.into();
        let slots = request.payload.len().div_ceil(SLOT_BYTES).clamp(1, SLOTS);
        let slots = self.slots.clone().acquire_many_owned(slots as u32).await.ok();
        let (answer, reply) = oneshot::channel();
        let _ = self.commands.send(Command::Call(Call::new(request, answer, slots)));
        Reply { reply, _session: self.commands.clone() }
    }

    /// Waits until every request has ended, then closes the session.
    pub async fn close(self) {
        let _ = self.commands.send(Command::Close);
        self.commands.closed().await;
    }
}

/// The outcome of a request that has been sent.
#[derive(Debug)]
#[must_use = "a request whose reply is dropped may never be sent"]
pub struct Reply {
    reply: oneshot::Receiver<Result<Bytes, CallError>>,
    /// Keeps the session open.
    _session: mpsc::UnboundedSender<Command>,
}

impl Future for Reply {
    type Output = Result<Bytes, CallError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // The driver answers every call, unless its runtime is shut down under it.
        Pin::new(&mut self.reply).poll(cx).map(|reply| reply.unwrap_or(Err(CallError::Interrupted)))
    }
}
