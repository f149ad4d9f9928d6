//! What an application implements.

use std::num::NonZeroU16;

use bytes::Bytes;
use zklb_log::warn;

use super::failure::Failure;
use super::request::Request;

/// No client has more requests unanswered.
const MAX_CONCURRENCY: usize = 1024;
const NOT_OUTERMOST: &str =
    "Concurrent must be the outermost handler; write Concurrent::new(Middleware(handler), limit)";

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

    // For `Concurrent` alone. The server calls it on the outermost handler before any request. The prefix keeps it from clashing with a method of an application's.
    #[doc(hidden)]
    fn zklb_concurrency(&mut self) -> Option<Concurrency<Self>>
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
/// handler: inside another it could run only one request at a time, so there it fails each with an error that says so.
/// A client of a release that cannot take replies out of order is served in order.
///
/// A drain does not wait for a request that has run for over half a second. That one ends here while its session goes on
/// elsewhere, and can no longer push or leave state.
#[derive(Clone, Debug)]
pub struct Concurrent<H> {
    handler: H,
    limit: NonZeroU16,
    /// Set once the server has found it, which it cannot inside another handler.
    is_outermost: bool,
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
        Self { handler, limit, is_outermost: false }
    }
}

impl<H: Handler + Clone> Handler for Concurrent<H> {
    async fn handle(&mut self, request: Request) -> Result<Bytes, Failure> {
        if !self.is_outermost {
            warn!("{NOT_OUTERMOST}");
            return Err(NOT_OUTERMOST.into());
        }
        self.handler.handle(request).await
    }

    fn zklb_concurrency(&mut self) -> Option<Concurrency<Self>> {
        self.is_outermost = true;
        Some(Concurrency { limit: self.limit, fork: Self::clone })
    }
}
