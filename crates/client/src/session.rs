//! Framed sessions, and the application's handle on one.
//!
//! A [`Session`] posts each call to a `mailbox`. One task for each session, the `driver`, takes the calls from there,
//! owns the connection, and replaces the server when it must. `calls` decides what becomes of each request, with no
//! I/O.
//!
//! The sessions of one client share its settings, breakers and retry budget. So each request takes one read lock, and
//! each batch of requests with its replies takes a shared mutex three times.

mod call;
mod calls;
mod driver;
pub(crate) mod events;
mod mailbox;
pub(crate) mod reply_stream;
pub(crate) mod request;
pub(crate) mod scope;
#[cfg(feature = "serde")]
mod typed;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::task::coop::consume_budget;
use tokio::time::timeout_at;
use tracing::debug_span;
use tracing::field::Empty;
use zklb_registry::Address;
use zklb_wire::SessionId;

use self::call::{Call, Outcome};
pub(crate) use self::driver::RetryBudget;
use self::driver::{Driver, Handle, SessionStatus};
use self::events::Events;
use self::reply_stream::{Parse, ReplyStream, Sink};
use self::request::Request;
use crate::bulkhead::Bulkhead;
use crate::error::CallError;
use crate::metrics::{Metric, Metrics};
use crate::placement::Placer;
use crate::placement::dial::Placed;
use crate::placement::identity::SessionIdentity;

/// An unanswered request takes one slot for each this many bytes, and at least one. So a session has at most 1,024
/// requests or 16 MiB unanswered.
const SLOT_BYTES: usize = 16 * 1024;
const SLOTS: usize = 1024;

struct Inner {
    id: SessionId,
    placer: Arc<Placer>,
    mailbox: mailbox::Sender,
    slots: Arc<Semaphore>,
    status: watch::Receiver<SessionStatus>,
}

/// A long-lived session, which moves when its server asks it to, and finds a new server whenever it
/// loses one.
///
/// Requests run in the order in which they are sent, unless the server has chosen to run them concurrently. Clones are
/// the same session, and it closes once no clone and no [`Reply`] is left.
#[derive(Clone)]
pub struct Session(Arc<Inner>);

impl Session {
    pub(crate) fn start(
        identity: SessionIdentity,
        key: Arc<[u8]>,
        placed: Placed,
        placer: Arc<Placer>,
        budget: RetryBudget,
    ) -> (Self, Events) {
        let id = identity.id;
        let Handle { mailbox, status, events } =
            Driver::spawn(identity, key, placed, placer.clone(), budget);
        let slots = Arc::new(Semaphore::new(SLOTS));
        (Self(Arc::new(Inner { id, placer, mailbox, slots, status })), events)
    }

    /// The id that every server of this session sees.
    pub fn id(&self) -> SessionId {
        self.0.id
    }

    /// The session's server, or `None` while it is failing over or has ended.
    pub fn server(&self) -> Option<Address> {
        match &*self.0.status.borrow() {
            SessionStatus::Connected { server, .. } => Some(server.clone()),
            SessionStatus::Reconnecting | SessionStatus::Ended(_) => None,
        }
    }

    /// The largest request that the session's server accepts, in bytes of payload and metadata. It can differ from
    /// server to server, and is `None` while the session has no server.
    pub fn max_payload(&self) -> Option<usize> {
        match *self.0.status.borrow() {
            SessionStatus::Connected { max_payload, .. } => Some(max_payload),
            SessionStatus::Reconnecting | SessionStatus::Ended(_) => None,
        }
    }

    /// Sends a request and waits for its reply: until its timeout, or else for however long a live server's handler
    /// takes.
    ///
    /// A request whose call is dropped, or times out, is not sent again. If it has been written it may still run, but
    /// is cancelled wherever its handler allows that.
    ///
    /// Each call has a `tracing` span named `call`, at the debug level, with the target `zklb_client`. It lasts over
    /// all retries, and has the fields `session`, `id`, `traceparent` and `error`.
    pub async fn call(&self, request: impl Into<Request>) -> Result<Bytes, CallError> {
        self.send(request).await.await
    }

    /// Like [`Self::call`], with a [fallback](Reply::or).
    ///
    /// ```
    /// # async fn example(session: zklb_client::Session) -> Result<(), zklb_client::CallError> {
    /// let news = session.call_or("headlines", async |_error| Ok("no news".into())).await?;
    /// # Ok(()) }
    /// ```
    pub async fn call_or(
        &self,
        request: impl Into<Request>,
        fallback: impl AsyncFnOnce(CallError) -> Result<Bytes, CallError>,
    ) -> Result<Bytes, CallError> {
        self.send(request).await.or(fallback).await
    }

    /// Sends a request without waiting for its reply, so that many can be under way.
    ///
    /// It waits only in the bulkhead's queue, or while 1,024 requests or 16 MiB are unanswered.
    ///
    /// ```
    /// # async fn example(session: zklb_client::Session) -> Result<(), zklb_client::CallError> {
    /// let first = session.send("one").await;
    /// let second = session.send("two").await;
    /// println!("{:?} {:?}", first.await?, second.await?);
    /// # Ok(()) }
    /// ```
    pub async fn send(&self, request: impl Into<Request>) -> Reply {
        self.send_with(request.into(), None).await
    }

    /// Sends a request whose reply is a stream, and waits until that has begun. Timeouts and retries apply only until
    /// then. A handler that gives a plain reply makes a stream of one part.
    ///
    /// ```
    /// # async fn example(session: zklb_client::Session) -> Result<(), zklb_client::CallError> {
    /// let mut export = session.stream("export").await?;
    /// while let Some(row) = export.recv().await? {
    ///     println!("{row:?}");
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn stream(&self, request: impl Into<Request>) -> Result<ReplyStream, CallError> {
        self.stream_of(request.into(), Ok).await
    }

    async fn stream_of<T>(
        &self,
        request: Request,
        parse: Parse<T>,
    ) -> Result<ReplyStream<T>, CallError> {
        let (sink, stream) = reply_stream::channel(self.clone(), parse);
        self.send_with(request, Some(sink)).await.await.map(|_| stream)
    }

    async fn send_with(&self, mut request: Request, sink: Option<Sink>) -> Reply {
        let discovery = self.0.placer.discovery();
        let (timeout, bulkhead) = discovery.settings(|it| (it.values.timeout, it.bulkhead.clone()));
        request.timeout = request.timeout.or(timeout);
        let slots = request.size().div_ceil(SLOT_BYTES).clamp(1, SLOTS) as u32;
        let span = debug_span!(
            target: "zklb_client",
            "call",
            session = %self.0.id,
            id = Empty,
            traceparent = request.metadata.get("traceparent"),
            error = Empty,
        );
        let (mut call, outcome) = Call::new(request, self.metrics().stopwatch(), span);
        call.sink = sink;
        consume_budget().await;
        // There is nearly always room at once, which saves setting a timer and queueing.
        let free = bulkhead.is_none().then(|| self.0.slots.clone().try_acquire_many_owned(slots));
        let room = match (free, call.deadline) {
            (Some(Ok(slots)), _) => Ok((None, slots)),
            (_, Some(at)) => {
                timeout_at(at, self.room(slots, bulkhead)).await.unwrap_or(Err(CallError::Expired))
            }
            (_, None) => self.room(slots, bulkhead).await,
        };
        match room {
            Ok((bulkhead, slots)) => {
                call.hold(bulkhead, slots);
                self.0.mailbox.post(call, || self.why_closed());
            }
            Err(error) => call.end(Err(error)),
        }
        Reply { outcome, session: self.clone() }
    }

    /// Waits until every request and streamed reply has ended or been dropped, then closes the session for all clones.
    pub async fn close(self) {
        self.0.mailbox.close();
        // The driver holds the other end for as long as it runs.
        let _ = self.0.status.clone().wait_for(|_| false).await;
    }

    /// Waits until the session is over, and returns the error that calls get from then on:
    /// [`Closed`](CallError::Closed), [`ClosedByServer`](CallError::ClosedByServer) or [`Denied`](CallError::Denied).
    pub async fn closed(&self) -> CallError {
        let _ = self.0.status.clone().wait_for(|now| matches!(now, SessionStatus::Ended(_))).await;
        self.why_closed()
    }

    fn why_closed(&self) -> CallError {
        match &*self.0.status.borrow() {
            SessionStatus::Ended(cause) => cause.clone(),
            SessionStatus::Connected { .. } | SessionStatus::Reconnecting => CallError::Closed,
        }
    }

    fn metrics(&self) -> &Arc<Metrics> {
        self.0.placer.metrics()
    }

    /// Waits for a place in the bulkhead, and for slots in the session's pipeline.
    async fn room(
        &self,
        slots: u32,
        bulkhead: Option<Arc<Bulkhead>>,
    ) -> Result<(Option<OwnedSemaphorePermit>, OwnedSemaphorePermit), CallError> {
        let place = match bulkhead {
            Some(bulkhead) => Some(bulkhead.enter().await?),
            None => None,
        };
        let slots = self.0.slots.clone().acquire_many_owned(slots).await;
        Ok((place, slots.map_err(|_| CallError::Closed)?))
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut session = f.debug_struct("Session");
        session.field("id", &self.id()).field("server", &self.server()).finish_non_exhaustive()
    }
}

/// The outcome of a request that has been sent. To drop it is to drop the [call](Session::call).
#[derive(Debug)]
#[must_use = "a request whose reply is dropped may never be sent"]
pub struct Reply {
    outcome: oneshot::Receiver<Outcome>,
    session: Session,
}

impl Reply {
    /// Waits for the reply. If the call fails, `fallback` gets the error, and returns a substitute or an error.
    ///
    /// A request that is itself at fault, as bad or too large, gets no fallback.
    pub async fn or(
        mut self,
        fallback: impl AsyncFnOnce(CallError) -> Result<Bytes, CallError>,
    ) -> Result<Bytes, CallError> {
        match (&mut self).await {
            outcome @ (Ok(_)
            | Err(
                CallError::BadRequest(_) | CallError::TooLarge { .. } | CallError::Unencodable(_),
            )) => outcome,
            Err(error) => {
                let outcome = fallback(error).await;
                self.session.metrics().record(Metric::Fallback { answered: outcome.is_ok() });
                outcome
            }
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if !self.outcome.is_terminated() {
            self.outcome.close();
            self.session.0.mailbox.note_dropped_call();
        }
    }
}

impl Future for Reply {
    type Output = Result<Bytes, CallError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // The driver answers every call, unless its runtime is shut down under it.
        Pin::new(&mut self.outcome).poll(cx).map(|it| it.unwrap_or(Err(CallError::Interrupted)))
    }
}
