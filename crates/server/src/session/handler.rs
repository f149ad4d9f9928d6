//! What an application implements.

use std::num::NonZeroU16;

use bytes::Bytes;
use futures_util::TryFutureExt;
use zklb_log::warn;

use super::failure::Failure;
use super::request::Request;

/// zklb's client never has more requests unanswered than this.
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

    /// Whether the handler runs several requests at once. By default it does not, and [`Concurrent`] is the usual way
    /// to change that.
    ///
    /// The server asks once, before the session's first request, and asks only the outermost handler. This is not a
    /// method, so that it hides no method of the implementing type.
    fn concurrency(_handler: &mut Self) -> Option<Concurrency<Self>>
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

/// Makes a handler of a function that returns any error, such as anyhow's.
///
/// ```
/// use zklb_server::{Request, handler_fn};
///
/// async fn double(request: Request) -> Result<String, std::num::ParseIntError> {
///     Ok((2 * i64::from(String::from_utf8_lossy(request.payload()).parse::<i32>()?)).to_string())
/// }
///
/// let handler = handler_fn(double);
/// ```
pub fn handler_fn<Reply, T, E>(
    mut handle: impl FnMut(Request) -> Reply + Clone + Send + 'static,
) -> impl Handler + Clone
where
    Reply: Future<Output = Result<T, E>> + Send + 'static,
    T: Into<Bytes> + 'static,
    E: Into<Failure> + 'static,
{
    move |request| handle(request).map_ok(Into::into).map_err(Into::into)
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
/// A client that cannot take replies out of order is served in order.
///
/// | | An ordered session | A concurrent session |
/// |---|---|---|
/// | Requests | One runs, and the others queue. | Up to the limit run. The rest wait at the client, where a crash cannot interrupt them. |
/// | A retry | Holds later requests back, or is given up. | Holds nothing back. |
/// | A move for balance, a key or a zone | Waits for every reply. | Waits up to half a second. With a slower call, the session stays until that has ended. |
/// | A drain, a stop or an open breaker | Waits for every reply. | Waits up to half a second, and leaves slower calls behind. |
/// | A panic | Fails its request, and the session gets a new handler. | The same, and the other running requests are left behind. |
///
/// A call that is left behind is a *straggler*. It runs on and is answered over the old connection, while its session
/// goes on elsewhere. Its handler can no longer push or leave state.
///
/// A request counts against the limit until its handler ends, even if its caller has given up. When such requests have
/// filled the limit for 10 s and others are waiting, the client fails the session over.
#[derive(Clone, Debug)]
pub struct Concurrent<H> {
    handler: H,
    limit: usize,
    /// Set when the server asks for the concurrency, which it does only of the outermost handler.
    is_outermost: bool,
}

impl<H: Handler + Clone> Concurrent<H> {
    /// Runs up to `limit` requests at once, from 1 to 1,024. The client holds any more back.
    pub fn new(handler: H, limit: usize) -> Self {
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

    fn concurrency(handler: &mut Self) -> Option<Concurrency<Self>> {
        handler.is_outermost = true;
        Some(Concurrency::up_to(handler.limit))
    }
}

/// How many requests a handler runs at once, as [`Handler::concurrency`] returns it.
#[derive(Debug)]
pub struct Concurrency<H> {
    pub(super) limit: NonZeroU16,
    /// Makes the handler for one request.
    pub(super) fork: fn(&H) -> H,
}

impl<H: Clone> Concurrency<H> {
    /// Up to `limit` requests, from 1 to 1,024, each on a clone of the handler.
    pub fn up_to(limit: usize) -> Self {
        let limit = NonZeroU16::new(limit.min(MAX_CONCURRENCY) as u16).unwrap_or(NonZeroU16::MIN);
        Self { limit, fork: H::clone }
    }
}
