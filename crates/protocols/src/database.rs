//! Moving a PostgreSQL or Redis connection by putting another server under it.
//!
//! A database's client cannot be asked to reconnect, so its session is made again on another server. The rule is that a
//! session moves only if all of its state is known and can be made again, and never to a server that lacks a write
//! which the session may have seen. Any other is [pinned](Pin).
//!
//! A [`Database`] follows the bytes of one connection, with no I/O. It knows when the session is *at rest*: no request
//! is unanswered and no transaction is open. It can hold new requests back to bring that moment about, and its
//! [`Step`] says what its owner is to do next. Those steps are conversations with a server over a [`Link`]:
//!
//! 1. [`Login::log_in`] opens a session on the target, while the client's requests still go to the source.
//! 2. At rest, [`Database::read_state`] asks the source for a snapshot.
//! 3. [`Database::restore`] makes the snapshot again on the target. Until that has succeeded, nothing has changed.

mod blob;
mod error;
mod interned;
mod link;
mod moving;
mod pin;
pub mod postgres;
pub mod redis;
mod session;
mod steps;

use std::mem;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub use self::blob::Blob;
pub use self::error::Error;
pub use self::link::{Link, Socket};
pub use self::moving::{Login, Target};
pub use self::pin::Pin;
use self::session::{AnySession, Snapshot};
use self::steps::{FIRST_IDLE_WAIT, Obstacle};
pub use self::steps::{Occasion, Orders, Reading, Step, TargetState};
use crate::{Insertion, Machine, Peer, Position, Requests, Sink};

/// What a health check has found out by logging in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// The server's role and progress.
    pub position: Position,
    /// How many of the connections to its port are those of replicas and of a failover manager.
    pub own_connections: u32,
}

/// Follows one connection to a database.
#[derive(Debug)]
pub struct Database {
    state: SavedDatabase,
    orders: Orders,
    /// When the client's requests or their answers last passed.
    active_at: Instant,
    /// How long it is to be idle before its state is read.
    idle_wait: Duration,
    /// When the state was last asked for, unless the session has run something since.
    asked_at: Option<Instant>,
    /// Since when its server has not had the role that it needs.
    evicted_at: Option<Instant>,
    /// Since when a request has been waiting for a server, not counting a pause.
    waiting_since: Option<Instant>,
    obstacle: Option<Box<Obstacle>>,
}

/// A [`Database`] in the hand-over format. A key may be added with a default, and none may be renamed. It holds the
/// client's password, and so must go only to a process of the same user.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SavedDatabase {
    session: AnySession,
    /// The session's state, unless it has run something since that was read.
    snapshot: Option<Box<Snapshot>>,
    /// Requests that have not been sent to any server.
    #[serde(skip)]
    held: Blob,
    /// What the client is to get ahead of the server's next bytes.
    #[serde(skip)]
    outbox: Blob,
    #[serde(skip)]
    has_lost_server: bool,
}

impl Database {
    /// Follows a PostgreSQL session from its first ReadyForQuery on.
    pub fn postgres(session: postgres::Session, now: Instant) -> Self {
        Self::new(AnySession::Postgres(session.into()), now)
    }

    /// Follows a Redis connection from its first byte on.
    pub fn redis(now: Instant) -> Self {
        Self::new(AnySession::Redis(Box::default()), now)
    }

    /// Passes everything untouched, for the reason `pin`.
    pub fn opaque(pin: Pin, now: Instant) -> Self {
        Self::new(AnySession::Opaque(pin), now)
    }

    fn new(session: AnySession, now: Instant) -> Self {
        let held = Blob::default();
        let outbox = Blob::default();
        let state = SavedDatabase { session, snapshot: None, held, outbox, has_lost_server: false };
        Self::resume(state, now)
    }

    /// Goes on where the saved one was.
    pub fn resume(state: SavedDatabase, now: Instant) -> Self {
        Self {
            asked_at: state.snapshot.as_ref().map(|_| now),
            state,
            orders: Orders::default(),
            active_at: now,
            idle_wait: FIRST_IDLE_WAIT,
            evicted_at: None,
            waiting_since: None,
            obstacle: None,
        }
    }

    /// Whether it has a server and keeps no bytes from either peer, so that any relay could go on with the connection.
    pub fn can_be_saved(&self) -> bool {
        let SavedDatabase { session, held, outbox, has_lost_server, .. } = &self.state;
        held.is_empty() && outbox.is_empty() && !has_lost_server && !session.get().withholds()
    }

    /// Its state, for another process to go on with. That is whole only while it [can be saved](Self::can_be_saved).
    pub fn save(&self) -> SavedDatabase {
        self.state.clone()
    }

    /// The session, if it is one of PostgreSQL.
    pub fn as_postgres(&self) -> Option<&postgres::Session> {
        if let AnySession::Postgres(session) = &self.state.session { Some(session) } else { None }
    }

    /// The session, if it is one of Redis.
    pub fn as_redis(&mut self) -> Option<&mut redis::Session> {
        if let AnySession::Redis(session) = &mut self.state.session { Some(session) } else { None }
    }

    /// Whether the connection to the server has ended.
    pub fn has_lost_server(&self) -> bool {
        self.state.has_lost_server
    }

    /// Fails a PostgreSQL query that is being held, as its server would have at a cancel request.
    pub fn cancel_held(&mut self) {
        let SavedDatabase { session, held, outbox, .. } = &mut self.state;
        if let AnySession::Postgres(session) = session {
            session.cancel_held(held, outbox);
        }
    }

    /// The last bytes for a client whose connection ends because its server must go.
    pub fn goodbye(&mut self) -> Vec<u8> {
        self.give_up_retry();
        let goodbye = self.state.session.get_mut().goodbye();
        [mem::take(&mut self.state.outbox).0, goodbye].concat()
    }

    /// Takes bytes that were read from `source` together with the end of a conversation.
    pub fn take_unread(&mut self, source: Peer, bytes: &[u8]) {
        let SavedDatabase { session, snapshot, held, outbox, .. } = &mut self.state;
        match source {
            Peer::Client => held.extend_from_slice(bytes),
            Peer::Server => {
                let keep = &mut |passed: &[u8]| outbox.extend_from_slice(passed);
                session.get_mut().read_responses(bytes, snapshot.is_some(), keep);
            }
        }
    }

    /// The requests that have been answered since the last call.
    pub fn take_requests(&mut self) -> Requests {
        self.state.session.get_mut().answered().map(mem::take).unwrap_or_default()
    }

    /// Counts the time since bytes last passed as the server's work, if it has had a request all that time.
    fn count_busy_time(&mut self, now: Instant) {
        let session = self.state.session.get_mut();
        if session.keeps_server_busy()
            && let Some(answered) = session.answered()
        {
            answered.note_busy(now - mem::replace(&mut self.active_at, now));
        }
    }

    /// Sends as many of the client's `bytes` as need not wait, and returns how many those are.
    fn pass_requests(&mut self, bytes: &[u8], now: Instant, sink: Sink<'_>) -> usize {
        let holds = self.orders.hold_requests();
        let passed = match self.state.has_lost_server || self.orders.is_fenced {
            true => 0,
            false => self.state.session.get_mut().read_requests(bytes, holds),
        };
        if passed > 0 {
            sink(&bytes[..passed], Insertion::default());
            self.note_request(now);
        }
        passed
    }

    fn can_release_held(&self) -> bool {
        let holds = self.orders.hold_requests();
        let may_pass = |next: &u8| !self.state.session.get().stops_before(*next, holds);
        !self.state.has_lost_server
            && !self.orders.is_fenced
            && self.state.held.first().is_some_and(may_pass)
    }
}

impl Machine for Database {
    fn pass_all(&mut self, source: Peer, bytes: &[u8], now: Instant, sink: Sink<'_>) {
        if bytes.is_empty() && self.output_due_at(source).is_none() {
            return;
        }
        self.count_busy_time(now);
        match source {
            Peer::Client if self.state.held.is_empty() => {
                let passed = self.pass_requests(bytes, now, sink);
                self.state.held.extend_from_slice(&bytes[passed..]);
            }
            Peer::Client => {
                let mut held = mem::take(&mut self.state.held);
                held.extend_from_slice(bytes);
                self.state.held = match self.pass_requests(&held, now, sink) {
                    0 => held,
                    passed => held[passed..].into(),
                };
            }
            Peer::Server => {
                let SavedDatabase { session, snapshot, outbox, .. } = &mut self.state;
                if !outbox.is_empty() {
                    sink(&mem::take(outbox), Insertion::default());
                }
                if !bytes.is_empty() {
                    let send = &mut |passed: &[u8]| sink(passed, Insertion::default());
                    session.get_mut().read_responses(bytes, snapshot.is_some(), send);
                    self.active_at = now;
                }
            }
        }
    }

    fn opaque_length(&mut self, source: Peer) -> usize {
        let SavedDatabase { session, held, outbox, has_lost_server, .. } = &self.state;
        let is_flowing = match source {
            Peer::Client => held.is_empty() && !has_lost_server && !self.orders.is_fenced,
            Peer::Server => outbox.is_empty(),
        };
        if is_flowing { session.get().opaque_length(source) } else { 0 }
    }

    fn skip(&mut self, source: Peer, length: usize, now: Instant) {
        self.count_busy_time(now);
        self.state.session.get_mut().skip(source, length);
        match source {
            Peer::Client => self.note_request(now),
            Peer::Server => self.active_at = now,
        }
    }

    fn output_due_at(&self, source: Peer) -> Option<Instant> {
        let is_due = match source {
            Peer::Client => self.can_release_held(),
            Peer::Server => !self.state.outbox.is_empty(),
        };
        is_due.then_some(self.active_at)
    }

    fn holds(&self, source: Peer) -> bool {
        source == Peer::Client && !self.state.held.is_empty()
    }

    fn outlasts_server(&mut self) -> bool {
        let session = self.state.session.get();
        self.state.has_lost_server |= session.can_outlast_server(self.state.snapshot.is_some());
        self.state.has_lost_server
    }
}
