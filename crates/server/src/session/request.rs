//! What a handler is given.

use std::future::pending;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio::time::sleep_until;
use zklb_wire::Metadata;

use super::cancellation::Cancellations;
use super::failure::{Cancelled, Failure, Rejection};
use super::reply_stream::StreamSlot;

/// One request of a session.
///
/// Its handler runs in a `tracing` span named `request`, at the debug level, with the target `zklb_server`. The span
/// has no parent, and has the fields `session`, `id` and `traceparent`.
#[derive(Clone, Debug)]
pub struct Request {
    pub(super) id: u64,
    pub(super) deadline: Option<Instant>,
    pub(super) metadata: Metadata,
    pub(super) payload: Bytes,
    pub(super) cancellations: Arc<Cancellations>,
    /// Set if the client has asked for a streamed reply.
    pub(crate) stream: Option<Arc<StreamSlot>>,
}

impl Request {
    /// The request's number, which is unique within the session, and the same on every retry on any server.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// When the client stops waiting, if it has a timeout. A request that is late before its turn
    /// reaches no handler. One that has begun is cut off only within [`Self::unless_cancelled`].
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// What the client has set under `key`, such as `traceparent`. Case matters.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key)
    }

    /// All the keys and values that the client has set.
    pub fn all_metadata(&self) -> impl Iterator<Item = (&str, &str)> {
        self.metadata.iter()
    }

    /// What the client sent.
    pub fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// What the client sent, to keep.
    pub fn into_payload(self) -> Bytes {
        self.payload
    }

    /// Runs `work`, but drops it and fails once nobody waits for the reply: the client has dropped its call or has gone,
    /// the deadline has passed, or the session has been [closed](crate::Session::close).
    ///
    /// Nothing else cancels a request, so wrap only what is safe to leave half done. Return the failure, wrapped or
    /// not.
    ///
    /// The server does not read a client's cancel while 256 requests or 256 KiB are queued, nor late in a stop. The
    /// deadline still works then.
    ///
    /// ```
    /// # use zklb_server::{Bytes, Failure, Request};
    /// # async fn search(_query: &[u8]) -> Bytes { Bytes::new() }
    /// async fn handle(request: Request) -> Result<Bytes, Failure> {
    ///     request.unless_cancelled(search(request.payload())).await
    /// }
    /// ```
    pub async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Result<T, Failure> {
        let late = async {
            match self.deadline {
                Some(deadline) => sleep_until(deadline.into()).await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            () = self.cancellations.wait_for(self.id) => Err(Cancelled.into()),
            done = work => Ok(done),
            () = late => Err(Cancelled.into()),
        }
    }

    /// Answers a client's `Session::stream` with `parts`. Return the result from the handler.
    ///
    /// The stream runs on after the handler has returned, and holds up no other request. It is polled only while the
    /// client has room, and is dropped if the client drops it. An error ends it, and the client gets the message.
    /// If the session moves, the stream stays here until its end. A stopping server cuts it off at the drain timeout.
    ///
    /// A session's [key](crate::Server::keys) does not move while a stream is open, so use pushes for what never ends. The
    /// stream may lock the key, but must unlock it before it yields a part.
    ///
    /// ```
    /// # use zklb_server::{Bytes, Failure, Request};
    /// async fn export(request: Request) -> Result<Bytes, Failure> {
    ///     let rows = (0..1_000_000).map(|row| Ok::<_, Failure>(format!("row {row}")));
    ///     request.stream(futures_util::stream::iter(rows))
    /// }
    /// ```
    pub fn stream<Part: Into<Bytes> + 'static, E: Into<Failure> + 'static>(
        &self,
        parts: impl Stream<Item = Result<Part, E>> + Send + 'static,
    ) -> Result<Bytes, Failure> {
        let unasked = || Rejection::bad_request("the reply is a stream; ask for it as one");
        self.stream
            .as_ref()
            .ok_or_else(unasked)?
            .fill(parts.map_ok(Into::into).map_err(Into::into).boxed());
        Ok(Bytes::new())
    }

    /// The bytes that count against the limits on buffers.
    pub(super) fn size(&self) -> usize {
        self.metadata.size() + self.payload.len()
    }
}
