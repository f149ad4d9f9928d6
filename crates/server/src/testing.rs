//! Testing handlers and keys with no socket and no ZooKeeper.
//!
//! ```
//! use zklb_server::testing::TestSession;
//! use zklb_server::{Failure, Request};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Failure> {
//! let mut echo = async |request: Request| Ok(request.into_payload());
//! let mut client = TestSession::new();
//! assert_eq!(client.call(&mut echo, "hello").await?, "hello");
//! # Ok(()) }
//! ```

use std::fmt;
use std::marker::PhantomData;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use zklb_net::sys::unique_id;
use zklb_wire::{Ask, Frame, Hello, METHOD_KEY, Metadata, SessionId, WantedKey};

use crate::admission::handshake::VerifiedHello;
use crate::builder::Builder;
use crate::keys::key::{Key, Keyed};
use crate::keys::local::{Ending, LocalKeys};
use crate::keys::{Keys, Owner, erase};
use crate::session::failure::Failure;
use crate::session::handler::Handler;
use crate::session::reply_stream::{Parts, StreamSlot};
use crate::session::request::Request;
use crate::session::{Session, SessionGuard};
use crate::state::State;

/// The client's end of a session. Make a handler for its [`session`](Self::session), and call that through this.
#[derive(Debug)]
pub struct TestSession {
    session: Session,
    guard: SessionGuard,
    last_id: u64,
}

impl TestSession {
    /// A session with no key and no credentials.
    pub fn new() -> Self {
        Self::with(None, Bytes::new())
    }

    /// A session whose client has named `key`, if any, and has presented `credentials`, unless they are empty.
    pub fn with(key: Option<&str>, credentials: impl Into<Bytes>) -> Self {
        Self::open(SessionId::from_bytes(unique_id().into_bytes()), key, credentials.into())
    }

    /// The same session as it arrives on its next server, where it needs a new handler. After
    /// [`TestKeys::hand_over`], it gets the pushes that it has missed when it joins its key again.
    #[must_use]
    pub fn moved(self) -> Self {
        let Self { session, last_id, .. } = self;
        let credentials = session.credentials().cloned().unwrap_or_default();
        Self { last_id, ..Self::open(session.id(), session.key(), credentials) }
    }

    fn open(session: SessionId, key: Option<&str>, credentials: Bytes) -> Self {
        let hello = Hello {
            session,
            heartbeat: Duration::ZERO,
            ask: Ask::ANY_LOAD,
            service: String::new(),
            zone: String::new(),
            state: Bytes::new(),
            stream: None,
            capabilities: Default::default(),
            key: key.map(|key| WantedKey {
                name: key.to_owned().into(),
                ticket: 0,
                is_handover: false,
            }),
        };
        let hello = VerifiedHello {
            hello: &hello,
            credentials,
            peer: (Ipv4Addr::LOCALHOST, 0).into(),
            arrived_at: std::time::Instant::now(),
            certificate: None,
            term: None,
            is_abandoned: false,
        };
        let (session, guard) = Session::new(hello, &State::new(Builder::new(), None));
        Self { session, guard, last_id: 0 }
    }

    /// The server's end.
    pub fn session(&self) -> Session {
        self.session.clone()
    }

    /// Has `handler` answer one request.
    pub async fn call(
        &mut self,
        handler: &mut impl Handler,
        payload: impl Into<Bytes>,
    ) -> Result<Bytes, Failure> {
        handler.handle(self.request("", payload.into())).await
    }

    /// Has `handler` answer one request for a streamed reply.
    pub async fn stream<H: Handler, P: Into<Bytes>>(
        &mut self,
        handler: &mut H,
        payload: P,
    ) -> Result<impl Stream<Item = Result<Bytes, Failure>> + Unpin + use<H, P>, Failure> {
        stream_from(handler, self.request("", payload.into())).await
    }

    /// The pushes since the last call of this.
    pub fn take_pushes(&mut self) -> Vec<Bytes> {
        let push = |frame| if let Frame::Push(payload) = frame { Some(payload) } else { None };
        self.guard.take().into_iter().filter_map(push).collect()
    }

    fn request(&mut self, method: &str, payload: Bytes) -> Request {
        let mut metadata = Metadata::default();
        if !method.is_empty() {
            metadata.insert(METHOD_KEY, method);
        }
        self.last_id += 1;
        self.session.request(self.last_id, metadata, payload)
    }
}

#[cfg(feature = "serde")]
impl TestSession {
    /// Like [`Self::call`], for a request that has a type.
    pub async fn invoke<M: crate::Method>(
        &mut self,
        handler: &mut impl Handler,
        method: &M,
    ) -> Result<M::Reply, Failure> {
        let reply = handler.handle(self.request(M::NAME, crate::json(method)?)).await?;
        Ok(serde_json::from_slice(&reply)?)
    }

    /// Like [`Self::stream`], for a request that has a type.
    pub async fn invoke_stream<H: Handler, M: crate::Method>(
        &mut self,
        handler: &mut H,
        method: &M,
    ) -> Result<impl Stream<Item = Result<M::Reply, Failure>> + Unpin + use<H, M>, Failure> {
        let parts = stream_from(handler, self.request(M::NAME, crate::json(method)?)).await?;
        Ok(parts.map(|part| Ok(serde_json::from_slice(&part?)?)))
    }
}

impl Default for TestSession {
    fn default() -> Self {
        Self::new()
    }
}

async fn stream_from(handler: &mut impl Handler, mut request: Request) -> Result<Parts, Failure> {
    let slot = request.stream.insert(Arc::new(StreamSlot::new(0))).clone();
    let whole = handler.handle(request).await?;
    Ok(slot.take().unwrap_or_else(|| stream::iter([Ok(whole)]).boxed()))
}

/// Keys that all live in this process. Each time that a key is opened, it has a higher token.
pub struct TestKeys<T>(Arc<LocalKeys>, PhantomData<fn() -> T>);

impl<T: Keyed> TestKeys<T> {
    /// `open` is as for [`Server::keys`](crate::Server::keys).
    pub fn new<Opening>(
        open: impl Fn(Key<T>, Option<Bytes>) -> Opening + Send + Sync + 'static,
    ) -> Self
    where
        Opening: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        Self(LocalKeys::new(erase(open)), PhantomData)
    }

    /// What the application joins its sessions to.
    pub fn keys(&self) -> Keys<T> {
        Keys::new(Owner::Test(self.0.clone()))
    }

    /// Moves the key: it is saved, and opened with that state. Its sessions then follow by [`TestSession::moved`].
    /// Unlike a server, this waits for no streamed reply.
    pub async fn hand_over(&self, key: &str) -> Result<(), Failure> {
        self.0.end(key, Ending::Move).await
    }

    /// Ends the key as when it is unused: it is [released](Keyed::release), and is next opened with no state.
    pub async fn release(&self, key: &str) -> Result<(), Failure> {
        self.0.end(key, Ending::Release).await
    }

    /// Ends the key as a crash does: it is dropped, and is next opened with no state.
    pub async fn crash(&self, key: &str) -> Result<(), Failure> {
        self.0.end(key, Ending::Crash).await
    }
}

impl<T> fmt::Debug for TestKeys<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestKeys").finish_non_exhaustive()
    }
}
