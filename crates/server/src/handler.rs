//! What an application implements.

use bytes::Bytes;

/// An error that ends one request. The client gets its message, and the session goes on.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Answers the requests of one session, one at a time and in order. It is dropped when the session
/// leaves this server.
///
/// A closure from a [`Request`] to a future is a handler too.
///
/// ```
/// use zklb_server::{Bytes, Failure, Handler, Request};
///
/// /// Keeps a running total for each session.
/// struct Sum(i64);
///
/// impl Handler for Sum {
///     async fn handle(&mut self, request: Request) -> Result<Bytes, Failure> {
///         let number: i64 = str::from_utf8(request.payload())?.parse()?;
///         self.0 = self.0.checked_add(number).ok_or("the total is too large")?;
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
    pub(crate) payload: Bytes,
}

impl Request {
    /// Unique within the session, and the same on every retry on any server.
    pub fn id(&self) -> u64 {
        self.id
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
