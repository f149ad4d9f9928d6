//! Deciding what is to become of a connection next. There is no I/O here, and the time is passed in.

use std::time::{Duration, Instant};

use super::{Database, Pin};
use crate::Readiness;

/// How long a session is idle before its state is read, so that it can outlast a crash of its server.
pub(super) const FIRST_IDLE_WAIT: Duration = Duration::from_secs(1);
/// The wait doubles, up to this, for a session that keeps waking soon after.
const LONGEST_IDLE_WAIT: Duration = Duration::from_secs(64);
/// A snapshot has been worth its query if it has lasted for this many idle waits.
const WORTHWHILE_WAITS: u32 = 4;
/// How long after a failed move the next may be tried.
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// The same, while a request waits for a server.
const URGENT_RETRY_AFTER: Duration = Duration::from_millis(200);
/// How long a Redis server that has lost its role has to refuse the writes that it holds.
const LAST_REFUSALS: Duration = Duration::from_secs(5);

/// Why a session should move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// The session is to move for balance, though it could stay.
    Balance,
    /// Its server drains, or has a role that the session's listener does not want.
    Necessity,
}

/// Why a session's state is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// It is about to move, and can stay if it has anything to lose.
    BeforeMove,
    /// Its server is going, or may go at any moment.
    BeforeLoss,
    /// It has been idle for a while, and its server might crash.
    WhenIdle,
}

/// How far the session on another server has come, to which a connection is to move.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TargetState {
    /// None has been asked for.
    #[default]
    None,
    /// It is being opened.
    Opening,
    /// It waits for the connection to come to rest.
    Ready,
}

/// What the owner of a connection wants of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Orders {
    /// Why it should move, if it should. It stays if it cannot.
    pub request: Option<Occasion>,
    /// The session on another server that the owner has for it.
    pub target: TargetState,
    /// Whether its server has lost its role, and must get no new transaction.
    pub is_evicted: bool,
    /// Whether that server may still take writes, and so must get nothing at all.
    pub is_fenced: bool,
    /// Whether any server has the role that it needs.
    pub has_candidate: bool,
    /// Whether new transactions are to be held.
    pub is_paused: bool,
    /// Whether the connection is to end at its next rest.
    pub is_stopping: bool,
    /// How long a request may wait for a server, outside a pause.
    pub patience: Duration,
}

impl Orders {
    pub(super) fn hold_requests(&self) -> bool {
        self.target == TargetState::Ready || self.is_evicted || self.is_paused || self.is_stopping
    }
}

/// What the owner of a connection is to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Open a session on another server, while the connection goes on.
    FindTarget,
    /// Read the state, and stay.
    ReadState(Reading),
    /// Move to the target that is ready, or else stay.
    Switch(Occasion),
    /// Move to any suitable server, since its own is gone or has lost its role.
    Relocate,
    /// Send the [goodbye](Database::goodbye), and end the connection.
    Close,
}

/// Why the latest move has failed.
#[derive(Debug)]
pub(super) struct Obstacle {
    pub(super) reason: Pin,
    /// When it failed. `None` once there is cause to try again at once.
    at: Option<Instant>,
}

impl Database {
    /// Takes in what its owner wants now.
    pub fn set_orders(&mut self, orders: Orders, now: Instant) {
        // Redis's replication id may have changed since an idle connection last asked for it.
        if orders.is_paused && !self.orders.is_paused && self.as_postgres().is_none() {
            self.asked_at = None;
        }
        self.orders = orders;
        self.evicted_at = orders.is_evicted.then(|| self.evicted_at.unwrap_or(now));
    }

    /// Why the session cannot move at present, as far as that is known.
    pub fn pin(&self) -> Option<Pin> {
        let session = self.state.session.get();
        let is_busy = self.orders.request == Some(Occasion::Necessity) && !session.is_at_rest();
        let obstacle = self.obstacle.as_ref().map(|it| it.reason.clone());
        session.pin().or(obstacle).or(is_busy.then_some(Pin::Busy))
    }

    /// Whether a move is worth asking for.
    pub fn readiness(&self, now: Instant) -> Readiness {
        match self.state.session.get().pin() {
            Some(Pin::Subscribed) => Readiness::Lossy,
            None if !self.is_known_pinned() && self.may_retry(now) => Readiness::Switchable,
            _ => Readiness::Pinned,
        }
    }

    /// Whether a pause has taken effect, as far as it can: no transaction is open, and the session is ready for its
    /// server to go.
    pub fn has_paused(&self) -> bool {
        let session = self.state.session.get();
        let is_ready = self.asked_at.is_some() || session.pin().is_some();
        session.is_at_rest() && is_ready
            || session.is_blocked()
            || session.is_refused()
            || self.state.has_lost_server
            || !session.is_followed()
    }

    /// What its owner is to do now. Nothing that has passed may still be on its way to either peer.
    pub fn next_step(&mut self, now: Instant) -> Option<Step> {
        let needs_server = self.needs_server();
        let is_waiting = needs_server && self.has_waiting_request() && !self.orders.is_paused;
        self.waiting_since = is_waiting.then(|| self.waiting_since.unwrap_or(now));

        let session = self.state.session.get();
        let Orders { request, target, is_evicted, has_candidate, is_paused, is_stopping, .. } =
            self.orders;
        let must_leave = request == Some(Occasion::Necessity) || is_stopping;
        if self.closes_at().is_some_and(|at| at <= now)
            || is_stopping && (needs_server || session.is_at_rest())
            || is_evicted && !session.is_followed()
            || must_leave && session.pin() == Some(Pin::Subscribed)
        {
            return Some(Step::Close);
        }
        if needs_server && has_candidate && self.may_retry(now) {
            return Some(Step::Relocate);
        }
        match (request, target) {
            (Some(occasion), TargetState::Ready) if session.is_at_rest() && !needs_server => {
                return Some(Step::Switch(occasion));
            }
            (Some(_), TargetState::None)
                if !self.orders.hold_requests()
                    && !needs_server
                    && self.readiness(now) == Readiness::Switchable =>
            {
                return Some(Step::FindTarget);
            }
            _ => {}
        }
        match self.snapshot_due_at()? {
            _ if is_paused || is_evicted => Some(Step::ReadState(Reading::BeforeLoss)),
            at => (at <= now).then_some(Step::ReadState(Reading::WhenIdle)),
        }
    }

    /// When its step or its readiness may change by the mere passing of time.
    pub fn alarm(&self, now: Instant) -> Option<Instant> {
        let times = [self.closes_at(), self.snapshot_due_at(), self.retry_at()];
        times.into_iter().flatten().filter(|at| *at > now).min()
    }

    /// Takes in that a move has failed, and that the session stays where it is.
    pub fn stay(&mut self, reason: Pin, now: Instant) {
        self.obstacle = Some(Obstacle { reason, at: Some(now) }.into());
    }

    /// Takes in that the servers have changed, so that a failed move is worth another try.
    pub fn retry_now(&mut self) {
        self.obstacle.iter_mut().for_each(|it| it.at = None);
    }

    pub(super) fn note_request(&mut self, now: Instant) {
        self.active_at = now;
        self.state.snapshot = None;
        if let Some(asked_at) = self.asked_at.take() {
            self.idle_wait = match now - asked_at < self.idle_wait * WORTHWHILE_WAITS {
                true => (self.idle_wait * 2).min(LONGEST_IDLE_WAIT),
                false => FIRST_IDLE_WAIT,
            };
        }
    }

    /// Whether it can run nothing until it has another server.
    fn needs_server(&self) -> bool {
        let session = self.state.session.get();
        self.state.has_lost_server
            || session.is_refused()
            || self.orders.is_evicted && session.is_at_rest()
    }

    fn has_waiting_request(&self) -> bool {
        !self.state.held.is_empty() || self.state.session.get().is_refused()
    }

    /// When a request has waited too long for a server, or a transaction must end because it has the wrong one.
    fn closes_at(&self) -> Option<Instant> {
        match self.evicted_at {
            // What a deposed primary goes on to commit is lost, so its client must not hear of it.
            Some(at) if !self.needs_server() && self.as_postgres().is_some() => Some(at),
            Some(at) if !self.needs_server() => Some(at + LAST_REFUSALS),
            _ => self.waiting_since?.checked_add(self.orders.patience),
        }
    }

    /// Whether its own state pins it, and it has run nothing since that was found.
    fn is_known_pinned(&self) -> bool {
        self.asked_at.is_some()
            && self.obstacle.as_ref().is_some_and(|it| it.reason.is_session_state())
    }

    fn retry_at(&self) -> Option<Instant> {
        let wait = if self.waiting_since.is_some() { URGENT_RETRY_AFTER } else { RETRY_AFTER };
        Some(self.obstacle.as_ref()?.at? + wait)
    }

    fn may_retry(&self, now: Instant) -> bool {
        self.retry_at().is_none_or(|at| at <= now)
    }

    fn snapshot_due_at(&self) -> Option<Instant> {
        let session = self.state.session.get();
        let is_due = self.asked_at.is_none()
            && !self.state.has_lost_server
            && session.is_at_rest()
            && session.pin().is_none();
        is_due.then(|| self.active_at + self.idle_wait)
    }
}
