//! Framed sessions, and the application's handle on one.
//!
//! Each session is one task, and sessions share no lock. `opening` takes a connection through its handshake and makes
//! its handler. `connection` then reads requests, calls the handler, writes replies, and keeps the heartbeat while the
//! handler waits. Concurrent requests are futures of that same task. Other tasks reach the session through its
//! `outbox`.

mod account;
mod cancellation;
mod connection;
pub(crate) mod failure;
pub(crate) mod gate;
pub(crate) mod handler;
mod inbox;
mod log_entry;
pub(crate) mod opening;
pub(crate) mod outbox;
pub(crate) mod reply_stream;
pub(crate) mod request;
#[cfg(feature = "serde")]
pub(crate) mod router;
pub(crate) mod server;
#[cfg(feature = "serde")]
pub(crate) mod typed;

use std::fmt;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::Instant;
use zklb_balance::Offer;
use zklb_protocols::{Activity, Readiness, WorkUnit};
use zklb_wire::{MAX_STATE, Metadata, SessionId, WantedKey};

use self::cancellation::Cancellations;
use self::gate::Gate;
use self::outbox::Outbox;
use self::request::Request;
use crate::admission::handshake::VerifiedHello;
use crate::error::PushError;
use crate::state::State;
use crate::state::directives::Directives;
use crate::state::offer::{Movable, Progress};

/// The longest message in a goodbye, which must fit the smallest limit on frames that a server can have.
const MAX_GOODBYE_MESSAGE: usize = 1000;

struct Inner {
    id: SessionId,
    peer: SocketAddr,
    certificate: Option<Box<[u8]>>,
    term: Option<u64>,
    max_payload: usize,
    state_from_client: Bytes,
    credentials: Bytes,
    /// Whether a move loses nothing: the server is stateless, or the handler carries its memory in the session's state.
    is_portable: AtomicBool,
    directives: watch::Receiver<Directives>,
    outbox: Outbox,
    activity: Activity,
    cancellations: Arc<Cancellations>,
    /// Set if the client has named a key.
    key: Option<Box<SessionKey>>,
}

/// The key that a session's client has named.
pub(crate) struct SessionKey {
    pub(crate) wanted: WantedKey,
    /// Whether the client prefers this server's zone.
    pub(crate) prefers_zone: bool,
    /// Set by the application's join, or else to `None` by the welcome, after which it is too late to join.
    pub(crate) membership: OnceLock<Option<Membership>>,
}

/// What ties a session to its key.
pub(crate) struct Membership {
    pub(crate) gate: Arc<Gate>,
    /// Called when the session has left the server.
    pub(crate) leave: Box<dyn Fn() + Send + Sync>,
}

impl Inner {
    fn membership(&self) -> Option<&Membership> {
        self.key.as_ref()?.membership.get()?.as_ref()
    }
}

/// Leaves out the credentials and the state, which may be secrets.
impl fmt::Debug for Inner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inner")
            .field("id", &self.id)
            .field("peer", &self.peer)
            .finish_non_exhaustive()
    }
}

impl Movable for Inner {
    /// A session whose move would lose its handler's memory is offered one only in a drain. A server that is over its
    /// cap makes the same offer as one that drains, so this asks the directives which it is.
    fn allows(&self, offer: Offer) -> bool {
        let may_move =
            self.is_portable.load(Ordering::Relaxed) || self.directives.borrow().is_draining();
        may_move && self.outbox.progress().allows(offer)
    }

    fn offer(&self, offer: Offer) -> bool {
        self.allows(offer) && self.outbox.offer(offer)
    }

    fn activity(&self) -> &Activity {
        &self.activity
    }

    fn progress(&self) -> Progress {
        self.outbox.progress()
    }
}

/// One client's session on this server. Clone it to push from anywhere.
#[derive(Clone, Debug)]
pub struct Session(Arc<Inner>);

impl Session {
    pub(crate) fn new(
        VerifiedHello { hello, credentials, peer, certificate, term, .. }: VerifiedHello<'_>,
        state: &State,
    ) -> (Self, SessionGuard) {
        let inner = Arc::new(Inner {
            id: hello.session,
            peer,
            certificate: certificate.map(Into::into),
            term,
            max_payload: state.config.max_frame,
            state_from_client: hello.state.clone(),
            credentials,
            is_portable: AtomicBool::new(state.config.is_stateless || !hello.state.is_empty()),
            directives: state.directives(),
            outbox: Outbox::new(),
            activity: Activity::new(Readiness::Lossless, WorkUnit::Busy, Instant::now().into()),
            cancellations: Arc::default(),
            key: hello.key.clone().map(|wanted| {
                let prefers_zone = state.is_in_zone(&hello.zone);
                Box::new(SessionKey { wanted, prefers_zone, membership: OnceLock::new() })
            }),
        });
        (Self(inner.clone()), SessionGuard(inner))
    }

    /// The id that the client chose. It stays the same on every server that the session visits.
    ///
    /// A session that fails over and comes back can briefly have two handlers on one server.
    pub fn id(&self) -> SessionId {
        self.0.id
    }

    /// The key that the client has given to `Client::with_key`, if that is text. Check that the client may use it, and
    /// then [join](crate::Keys::join) it.
    pub fn key(&self) -> Option<&str> {
        str::from_utf8(&self.0.key.as_ref()?.wanted.name).ok()
    }

    pub(crate) fn session_key(&self) -> Option<&SessionKey> {
        self.0.key.as_deref()
    }

    pub(crate) fn outbox(&self) -> &Outbox {
        &self.0.outbox
    }

    /// A request of this session that has come through no connection.
    pub(crate) fn request(&self, id: u64, metadata: Metadata, payload: Bytes) -> Request {
        let cancellations = self.0.cancellations.clone();
        Request { id, deadline: None, metadata, payload, cancellations, stream: None }
    }

    /// The client's address.
    pub fn peer(&self) -> SocketAddr {
        self.0.peer
    }

    /// Under mutual TLS, the client's verified certificate in DER. Nothing else that a client says of
    /// itself is proven, not even the session's id.
    pub fn client_certificate(&self) -> Option<&[u8]> {
        self.0.certificate.as_deref()
    }

    /// What the client has presented with `Client::with_credentials`, if anything. Check it in
    /// [`Server::serve_with`](crate::Server::serve_with).
    ///
    /// The check must end within the hello timeout, and within three of the client's heartbeats or 1.5 s, whichever is
    /// longer. Otherwise the client tries another server.
    pub fn credentials(&self) -> Option<&Bytes> {
        Some(&self.0.credentials).filter(|credentials| !credentials.is_empty())
    }

    /// On an active/standby server, the term of the leadership that admitted the session. Pass it to
    /// shared storage as a fencing token, since nothing else can stop a handler that was paused.
    pub fn term(&self) -> Option<u64> {
        self.0.term
    }

    /// What the session's earlier handlers last [left with the client](Self::leave_state), if anything.
    ///
    /// The client can forge it, so check it as you would a request, or sign it.
    pub fn state_from_client(&self) -> Option<&Bytes> {
        Some(&self.0.state_from_client).filter(|state| !state.is_empty())
    }

    /// Leaves up to 4 KiB with the client for the session's next handler, in place of any earlier
    /// state. An empty one clears it.
    ///
    /// A move carries the very last state, even one left by the handler's `drop`. After a crash the
    /// next handler gets one that is no older than the last reply that the client saw.
    ///
    /// The first call, even with an empty state, also lets the session move for the sake of balance.
    pub fn leave_state(&self, state: impl Into<Bytes>) -> Result<(), PushError> {
        self.0.outbox.leave_state(within(state.into(), self.0.max_payload.min(MAX_STATE))?)?;
        self.0.is_portable.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Ends the session for good. Its client is told the first 1,000 bytes of `message`, and looks for no other server.
    ///
    /// Earlier pushes still arrive, and no further request begins. Those that are running are
    /// [cancelled](crate::Request::unless_cancelled), or else have the drain timeout in which to reply. At the client,
    /// a cancelled request fails as `Failed`, one that is cut off as `Interrupted`, and later calls as
    /// `ClosedByServer`.
    ///
    /// A client that misses or ignores the goodbye comes back. To keep it out, [deny](crate::Denied) it too. This does
    /// nothing to a session that has left for another server.
    pub fn close(&self, message: &str) {
        if self
            .0
            .outbox
            .close_by_application(&message[..message.floor_char_boundary(MAX_GOODBYE_MESSAGE)])
        {
            self.0.cancellations.cancel_all();
        }
    }

    /// Whether the session has been closed, or has left this server.
    pub fn is_closed(&self) -> bool {
        self.0.outbox.is_closed()
    }

    /// Waits until it [is closed](Self::is_closed), as a task that pushes to it should.
    pub async fn closed(&self) {
        self.0.outbox.closed().await;
    }

    /// Queues `payload` for the client, waiting while 1 MiB is queued already.
    ///
    /// Pushes arrive in order, and those of a handler before its reply. A move loses none. They
    /// are not acknowledged, so the last ones before a connection breaks can be lost.
    pub async fn push(&self, payload: impl Into<Bytes>) -> Result<(), PushError> {
        self.0.outbox.push(within(payload.into(), self.0.max_payload)?).await
    }

    /// Like [`Self::push`], but fails rather than waits. Use it to broadcast, so that one slow
    /// client does not hold up the rest.
    pub fn try_push(&self, payload: impl Into<Bytes>) -> Result<(), PushError> {
        self.0.outbox.try_push(within(payload.into(), self.0.max_payload)?)
    }
}

pub(crate) fn within(payload: Bytes, limit: usize) -> Result<Bytes, PushError> {
    if payload.len() > limit { Err(PushError::TooLarge { limit }) } else { Ok(payload) }
}

/// The connection's reference to the session. Dropping it closes the session.
#[derive(Debug)]
pub(crate) struct SessionGuard(Arc<Inner>);

impl Deref for SessionGuard {
    type Target = Outbox;

    fn deref(&self) -> &Outbox {
        &self.0.outbox
    }
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        self.close(Progress::Closed);
        drop(self.take());
        self.0.cancellations.cancel_all();
        if let Some(key) = &self.0.key
            && let Some(membership) = key.membership.get_or_init(|| None)
        {
            (membership.leave)();
        }
    }
}
