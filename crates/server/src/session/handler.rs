//! What an application implements.

use std::time::Instant;

use bytes::Bytes;

/// An error that ends one request. The client gets its message, and the session goes on.
///
/// Unless it is a [`Rejection::BadRequest`], it counts with the client's circuit breaker, and an
/// idempotent request may be sent again.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A [`Failure`] that tells the client more than a message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    /// The request is at fault, and would fail on any server. It is not sent again.
    #[error("{0}")]
    BadRequest(String),
    /// The handler has too much to do, and has done nothing of this request. Any request may be sent
    /// again after this.
    #[error("overloaded")]
    Overloaded,
}

impl Rejection {
    /// A [`Self::BadRequest`] with the message of `cause`.
    pub fn bad_request(cause: impl std::fmt::Display) -> Self {
        Self::BadRequest(cause.to_string())
    }
}

/// Answers the requests of one session, one at a time and in order. It is dropped when the session
/// leaves this server.
///
/// A closure from a [`Request`] to a future is a handler too.
///
/// ```
/// use zklb_server::{Bytes, Failure, Handler, Rejection, Request};
///
/// /// Keeps a running total for each session.
/// struct Sum(i64);
///
/// impl Handler for Sum {
///     async fn handle(&mut self, request: Request) -> Result<Bytes, Failure> {
///         let number = String::from_utf8_lossy(request.payload()).parse();
///         self.0 = self.0.saturating_add(number.map_err(Rejection::bad_request)?);
///         Ok(self.0.to_string().into())
///     }
/// }
/// ```
pub trait Handler: Send + 'static {
    /// Answers one request.
    ///
    /// It may wait as long as it likes, because heartbeats go on meanwhile. It must not block its
    /// thread: use `spawn_blocking`. If the client goes away, it has the drain timeout to finish.
    /// If it panics, the client is told and starts over with a new handler.
    fn handle(&mut self, request: Request) -> impl Future<Output = Result<Bytes, Failure>> + Send;
}

impl<F, Reply> Handler for F
where
    F: FnMut(Request) -> Reply + Send + 'static,
    Reply: Future<Output = Result<Bytes, Failure>> + Send,
{
    fn handle(&mut self, request: Request) -> impl Future<Output = Result<Bytes, Failure>> + Send {
        self(request)
    }
}

/// One request of a session.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) id: u64,
    pub(crate) deadline: Option<Instant>,
    pub(crate) payload: Bytes,
}

impl Request {
    /// Unique within the session, and the same on every retry on any server.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// When the client stops waiting, if it has a timeout. A request that is late before its turn
    /// reaches no handler, but one that has begun is not cut off.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// What the client sent.
    pub fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// What the client sent, to keep.
    pub fn into_payload(self) -> Bytes {
        self.payload
    }
}
