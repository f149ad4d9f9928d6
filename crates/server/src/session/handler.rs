//! What an application implements.

use std::num::NonZeroU16;

use bytes::Bytes;

use super::request::Request;

/// No client has more requests unanswered.
const MAX_CONCURRENCY: usize = 1024;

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

/// A [`Failure`] by which [`Server::serve_with`](crate::Server::serve_with) turns a client away for good. The client
/// gets the message, and asks no other server. It may be wrapped in other errors, such as anyhow's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the client is denied")]
pub struct Denied(#[source] Grounds);

/// A wrapper may hide an error's type, but not that of its source.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
struct Grounds(String);

impl Denied {
    /// A denial with the message of `cause`.
    pub fn because(cause: impl std::fmt::Display) -> Self {
        Self(Grounds(cause.to_string()))
    }

    /// The message of the denial that is behind `failure`, if one is.
    pub(super) fn behind(failure: &Failure) -> Option<String> {
        let mut sources = std::iter::successors(failure.source(), |error| error.source());
        sources.find_map(|error| Some(error.downcast_ref::<Grounds>()?.0.clone()))
    }
}

/// Answers the requests of one session, one at a time and in order unless it is [`Concurrent`]. It is dropped
/// when the session leaves this server.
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

    // For `Concurrent` alone. The prefix keeps it from clashing with a method of an application's.
    #[doc(hidden)]
    fn zklb_concurrency(&self) -> Option<Concurrency<Self>>
    where
        Self: Sized,
    {
        None
    }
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

/// Runs several requests of a session at once, each on a clone of a handler. Replies leave as they are ready, so a
/// slow request holds up no other.
///
/// ```no_run
/// # use zklb_server::{Concurrent, Request, Server};
/// # async fn example(server: Server) {
/// let echo = |request: Request| async { Ok(request.into_payload()) };
/// server.serve(move |_session| Concurrent::new(echo, 100), std::future::pending()).await;
/// # }
/// ```
///
/// The requests share their session's task: spawn what should use other cores. It must be the outermost
/// handler. A client of a release that cannot take replies out of order is served in order.
///
/// A drain does not wait for a request that has run for over half a second. That one ends here while its session goes on
/// elsewhere, and can no longer push or leave state.
#[derive(Clone, Debug)]
pub struct Concurrent<H> {
    handler: H,
    limit: NonZeroU16,
}

/// How a handler runs requests side by side.
pub struct Concurrency<H> {
    pub(super) limit: NonZeroU16,
    /// Makes the handler for one request.
    pub(super) fork: fn(&H) -> H,
}

impl<H: Handler + Clone> Concurrent<H> {
    /// Runs up to `limit` requests at once, from 1 to 1,024. The client holds any more back.
    pub fn new(handler: H, limit: usize) -> Self {
        let limit = NonZeroU16::new(limit.min(MAX_CONCURRENCY) as u16).unwrap_or(NonZeroU16::MIN);
        Self { handler, limit }
    }
}

impl<H: Handler + Clone> Handler for Concurrent<H> {
    fn handle(&mut self, request: Request) -> impl Future<Output = Result<Bytes, Failure>> + Send {
        self.handler.handle(request)
    }

    fn zklb_concurrency(&self) -> Option<Concurrency<Self>> {
        Some(Concurrency { limit: self.limit, fork: Self::clone })
    }
}
