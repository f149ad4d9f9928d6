//! A database connection on the event loop: what its machine is told, and what it reports.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;
use zklb_client::relay::{RelayConnector, StreamGuard};
use zklb_protocols::Urgency;
use zklb_protocols::database::{Database, Login, Occasion, Orders, Pin, Step, TargetState};
use zklb_registry::Address;

use super::pause::Ticket;
use super::roles::Standing;
use super::steps::Prepared;
use super::{DatabaseRole, Databases};

/// How long a session on another server waits for the connection to come to rest.
const TARGET_WAITS: Duration = Duration::from_secs(10);

/// Keeps a connection among those that a pause must wait for.
pub(super) struct Presence {
    databases: Arc<Databases>,
    ticket: Ticket,
}

impl Presence {
    pub(super) fn new(databases: &Arc<Databases>) -> Self {
        Self { ticket: databases.pause.enter(), databases: databases.clone() }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.databases.pause.leave(&mut self.ticket);
    }
}

pub(crate) struct Session {
    pub(crate) database: Database,
    presence: Presence,
    target: Target,
    /// What follows from the roles of this version. Zero has them read again.
    version: u64,
    standing: Standing,
    has_candidate: bool,
    patience: Duration,
    /// The number of cancel requests at which it has last looked for its own.
    marks: u32,
    /// Set once the server that it has lost has been consulted.
    pub(super) has_consulted: bool,
}

/// The session on another server, to which the connection is to move.
enum Target {
    None,
    Opening(oneshot::Receiver<Result<Box<Prepared>, Pin>>),
    Ready(Box<Prepared>),
}

/// Where the outcome of opening a target is sent.
pub(crate) type TargetReply = oneshot::Sender<Result<Box<Prepared>, Pin>>;

impl Session {
    pub(super) fn new(mut database: Database, presence: Presence, server: &Address) -> Self {
        let Databases { scripts, settings, .. } = &*presence.databases;
        if let Some(redis) = database.as_redis() {
            redis.configure(scripts.clone(), settings.role == DatabaseRole::Primary);
        }
        let mut session = Self {
            database,
            presence,
            target: Target::None,
            version: 0,
            standing: Standing::Fitting,
            has_candidate: false,
            patience: Duration::ZERO,
            marks: 0,
            has_consulted: false,
        };
        session.arrive_at(server);
        session
    }

    /// Goes on with a predecessor's session.
    pub(in crate::listener) fn adopt(
        database: Database,
        databases: &Arc<Databases>,
        server: &Address,
    ) -> Self {
        Self::new(database, Presence::new(databases), server)
    }

    pub(super) fn databases(&self) -> &Arc<Databases> {
        &self.presence.databases
    }

    /// Takes in that `server` has the session from now on.
    pub(super) fn arrive_at(&mut self, server: &Address) {
        self.version = 0;
        self.standing = Standing::Fitting;
        self.has_consulted = false;
        if let Some(postgres) = self.database.as_postgres() {
            self.presence.databases.cancel_keys.insert(postgres.cancel_keys(), server);
        }
    }

    /// Tells the machine what is wanted of it. This comes before any bytes pass.
    pub(in crate::listener) fn update_orders(
        &mut self,
        stream: &StreamGuard,
        connector: &RelayConnector,
        now: Instant,
    ) {
        let databases = &self.presence.databases;
        let marks = databases.cancel_keys.marks();
        if std::mem::replace(&mut self.marks, marks) != marks
            && let Some(postgres) = self.database.as_postgres()
            && databases.cancel_keys.take_mark(postgres.cancel_keys().0)
        {
            self.database.cancel_held();
        }
        // A pause ends only after the roles have changed, so it is read before them.
        let is_paused = databases.pause.number().is_some();
        let version = databases.version.load(Ordering::Acquire);
        if std::mem::replace(&mut self.version, version) != version {
            let roles = databases.roles.borrow();
            self.standing = roles.standing(stream.server().0);
            self.has_candidate = !roles.usable.is_empty();
            self.patience = connector.connect_timeout();
            self.database.retry_now();
        }
        let request = match stream.exchange_readiness(self.database.readiness(now)) {
            _ if self.standing == Standing::Unwanted => Some(Occasion::Necessity),
            Some(Urgency::Lossless) => Some(Occasion::Balance),
            request => request.map(|_| Occasion::Necessity),
        };
        let is_stopping = databases.is_stopping.load(Ordering::Relaxed);
        let is_evicted = self.standing.is_evicted();
        let is_fenced = self.standing == Standing::Deposed;
        if request.is_none() || is_paused || is_evicted || self.database.has_lost_server() {
            self.target = Target::None;
        }
        let target = self.poll_target(stream, now);
        let Self { has_candidate, patience, .. } = *self;
        let orders = Orders {
            request,
            target,
            is_evicted,
            is_fenced,
            has_candidate,
            is_paused,
            is_stopping,
            patience,
        };
        self.database.set_orders(orders, now);
    }

    fn poll_target(&mut self, stream: &StreamGuard, now: Instant) -> TargetState {
        let failure = match &mut self.target {
            Target::None => return TargetState::None,
            Target::Ready(target) if now < target.opened_at + TARGET_WAITS => {
                return TargetState::Ready;
            }
            Target::Ready(_) => Pin::Busy,
            Target::Opening(reply) => match reply.try_recv() {
                Err(TryRecvError::Empty) => return TargetState::Opening,
                Err(TryRecvError::Closed) => Pin::Refused("the listener is stopping".into()),
                Ok(Err(pin)) => pin,
                Ok(Ok(target)) => {
                    self.target = Target::Ready(target);
                    return TargetState::Ready;
                }
            },
        };
        self.target = Target::None;
        self.database.stay(failure, now);
        stream.stay();
        TargetState::None
    }

    /// Reports what the bytes that have passed have changed, and returns the next step if the relay `is_quiet`.
    pub(in crate::listener) fn next_step(
        &mut self,
        stream: &StreamGuard,
        is_quiet: bool,
        now: Instant,
    ) -> Option<Step> {
        stream.exchange_readiness(self.database.readiness(now));
        stream.count_requests(self.database.take_requests(), now);
        let Presence { databases, ticket } = &mut self.presence;
        let pause = databases.pause.number().filter(|_| self.database.has_paused());
        databases
            .pause
            .set_rest(ticket, pause.map(|number| (number, self.database.pin().is_some())));
        self.database.next_step(now).filter(|_| is_quiet)
    }

    /// When it must be advanced although no bytes pass.
    pub(in crate::listener) fn alarm(&self, now: Instant) -> Option<Instant> {
        match &self.target {
            Target::Ready(target) => Some(target.opened_at + TARGET_WAITS),
            // Its search wakes the connection, but cannot if that has since been restarted elsewhere.
            Target::Opening(_) => self.database.alarm(now).or(Some(now + Duration::from_secs(1))),
            _ => self.database.alarm(now),
        }
    }

    /// Begins to wait for a target. Returns what opens it, and where that is to be sent.
    pub(in crate::listener) fn await_target(&mut self) -> Option<(Login, TargetReply)> {
        let login = self.database.login().ok()?;
        let (reply, receiver) = oneshot::channel();
        self.target = Target::Opening(receiver);
        Some((login, reply))
    }

    pub(super) fn take_target(&mut self) -> Option<Box<Prepared>> {
        match std::mem::replace(&mut self.target, Target::None) {
            Target::Ready(target) => Some(target),
            _ => None,
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(postgres) = self.database.as_postgres() {
            self.presence.databases.cancel_keys.remove(postgres.cancel_keys().0);
        }
    }
}
