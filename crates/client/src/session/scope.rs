//! Request collapsing: identical idempotent calls are made once, and share the reply.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use zklb_wire::Metadata;

use crate::error::CallError;
use crate::metrics::Metric;
use crate::session::Session;
use crate::session::call::Outcome;
use crate::session::request::Request;

const MAX_CALLS: usize = 1024;
const MAX_BYTES: usize = 16 << 20;

/// The metadata is part of the key, because it may change the answer, as a language or a user does.
type Key = (Bytes, Metadata);

#[derive(Debug, Default)]
struct ReplyCache {
    calls: HashMap<Key, Arc<OnceCell<Outcome>>>,
    bytes: usize,
    /// Set for good once a write has an unknown outcome, because it may then change the answers at any later time.
    is_disabled: bool,
}

/// Calls on one session, of which the idempotent ones with equal payloads and metadata are made once and share the
/// reply. Make one for a unit of work, such as the rendering of a page, and then drop it.
///
/// A failure is shared only by those that were waiting for it. Everything is forgotten past 1,024 calls or 16 MiB, and
/// both when a call that is not idempotent begins and when it ends, since that may change the answers. If such a call is
/// dropped, times out or loses its server, it may take effect at any later time, and the scope shares nothing more.
///
/// ```
/// # use zklb_client::{CallError, Request, Session};
/// # async fn example(session: Session) -> Result<(), CallError> {
/// let scope = session.scope();
/// let user = || scope.call(Request::idempotent("user 7"));
/// let (for_header, for_footer) = tokio::try_join!(user(), user())?; // One request.
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Scope {
    session: Session,
    cache: Mutex<ReplyCache>,
}

impl Session {
    /// A scope in which identical idempotent calls are made once.
    pub fn scope(&self) -> Scope {
        Scope { session: self.clone(), cache: Mutex::default() }
    }
}

impl Scope {
    /// Like [`Session::call`]. A call that shares another's reply shares its timeout too.
    pub async fn call(&self, request: impl Into<Request>) -> Result<Bytes, CallError> {
        let request = request.into();
        if !request.idempotent {
            let reply = self.session.send(request).await;
            let mut write = Write::begin(&self.cache);
            let outcome = reply.await;
            write.has_ended = !matches!(outcome, Err(CallError::TimedOut | CallError::Interrupted));
            return outcome;
        }
        let key = (request.payload.clone(), request.metadata.clone());
        let mut is_shared = true;
        let cell = self.cache.lock().cell(&key);
        let call = || async {
            is_shared = false;
            self.session.call(request).await
        };
        let outcome = cell.get_or_init(call).await.clone();
        let mut cache = self.cache.lock();
        match &outcome {
            _ if is_shared => self.session.metrics().record(Metric::SharedReply),
            Ok(reply) => cache.bytes += reply.len(),
            Err(_) => drop(cache.calls.remove(&key)),
        }
        outcome
    }
}

/// A call that is not idempotent, while it is under way. On a concurrent session other calls overtake it, so what they
/// have read must be forgotten when this is dropped.
struct Write<'a> {
    cache: &'a Mutex<ReplyCache>,
    /// Whether the server is known to be done with the call.
    has_ended: bool,
}

impl<'a> Write<'a> {
    fn begin(cache: &'a Mutex<ReplyCache>) -> Self {
        cache.lock().clear();
        Self { cache, has_ended: false }
    }
}

impl Drop for Write<'_> {
    fn drop(&mut self) {
        let mut cache = self.cache.lock();
        cache.clear();
        cache.is_disabled |= !self.has_ended;
    }
}

impl ReplyCache {
    fn clear(&mut self) {
        *self = Self { is_disabled: self.is_disabled, ..Self::default() };
    }

    fn cell(&mut self, key @ (payload, metadata): &Key) -> Arc<OnceCell<Outcome>> {
        if self.is_disabled {
            return Arc::default();
        }
        if let Some(cell) = self.calls.get(key) {
            return cell.clone();
        }
        if self.calls.len() >= MAX_CALLS || self.bytes >= MAX_BYTES {
            self.clear();
        }
        self.bytes += payload.len() + metadata.size();
        self.calls.entry(key.clone()).or_default().clone()
    }
}
