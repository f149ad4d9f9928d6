//! The task behind a session. It is one state machine, which uses a server for as long as it can and then finds the
//! next.
//!
//! `state` lists the states, and [`Driver::step`] dispatches on them. `moves` has the planned changes of server,
//! `failover` the unplanned ones, and `ending` the end of a session that its service has closed or denied.

mod ending;
mod failover;
mod moves;
mod requests;
mod state;
mod stragglers;

use std::future::poll_fn;
use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use zklb_balance::{Affinity, Budget, Offer};
use zklb_net::sys;
use zklb_registry::Address;
use zklb_wire::{Feature, Frame, GoodbyeReason, LinkError, Status};

use self::failover::Flapping;
use self::requests::poll_deadlines;
use self::state::{Connection, State, Step, Timer};
use self::stragglers::Stragglers;
use super::calls::Calls;
use super::events::{self, Event, EventSender, Events};
use super::mailbox::{self, Intent, mailbox};
use crate::error::{CallError, Loss};
use crate::placement::Placer;
use crate::placement::dial::Placed;
use crate::placement::identity::SessionIdentity;

const BLOCKED: &str = "it takes no more requests, and answers none of those that were given up";

/// The retry budget, which all of a client's sessions share.
pub(crate) type RetryBudget = Arc<Mutex<Budget>>;

/// The application's ends of a driver's channels.
pub(super) struct Handle {
    pub(super) mailbox: mailbox::Sender,
    pub(super) status: watch::Receiver<SessionStatus>,
    pub(super) events: Events,
}

/// What the application can see of a session's state.
pub(super) enum SessionStatus {
    Connected {
        server: Address,
        max_payload: usize,
    },
    /// The session has lost its server, and is looking for another.
    Reconnecting,
    /// A server has ended the session, and calls fail with this error.
    Ended(CallError),
}

impl SessionStatus {
    fn connected(placed: &Placed) -> Self {
        Self::Connected { server: placed.claim.server.clone(), max_payload: placed.max_payload }
    }
}

/// The part of a session that outlasts its connections.
pub(super) struct Driver {
    identity: SessionIdentity,
    affinity: Affinity<Address>,
    placer: Arc<Placer>,
    budget: RetryBudget,
    mailbox: mailbox::Receiver,
    status: watch::Sender<SessionStatus>,
    events: EventSender,
    calls: Calls,
    /// The timer for deadlines and retries. It is made when a call first needs it.
    timer: Option<Timer>,
    /// Whether a call has been dropped since the server was last told.
    any_dropped: bool,
    /// Old connections on which something still runs. Each has a call or a stream that the application holds.
    stragglers: Vec<Stragglers>,
    closing: bool,
    flapping: Flapping,
}

/// Why a connection is over.
enum Disconnect {
    /// The application is done with the session.
    Closed,
    /// The server has answered a leave with its goodbye, or the session's key has moved.
    Moved,
    /// The server's application has closed the session, with this message.
    ClosedByServer(String),
    Lost(Loss),
}

impl Driver {
    /// Starts the session's task. It ends when the session is closed, or when the session and all its replies are
    /// dropped.
    pub(super) fn spawn(
        identity: SessionIdentity,
        key: Arc<[u8]>,
        placed: Placed,
        placer: Arc<Placer>,
        budget: RetryBudget,
    ) -> Handle {
        let (poster, mailbox) = mailbox();
        let (sender, events) = events::channel();
        let (publisher, status) = watch::channel(SessionStatus::connected(&placed));
        let mut driver = Self {
            identity,
            affinity: Affinity::new(key),
            placer,
            budget,
            mailbox,
            status: publisher,
            events: sender,
            calls: Calls::default(),
            timer: None,
            any_dropped: false,
            stragglers: Vec::new(),
            closing: false,
            flapping: Flapping::new(),
        };
        driver.events.skips = driver.identity.needs_owner;
        driver.calls.set_capabilities(placed.capabilities);
        let mut state = Some(State::Serving(Connection::new(placed)));
        sys::spawn(poll_fn(move |cx| {
            while let Some(current) = state.take() {
                match driver.step(current, cx) {
                    Step::Wait(same) => {
                        state = Some(same);
                        return Poll::Pending;
                    }
                    Step::Next(next) => state = Some(next),
                    Step::Closed => {}
                }
            }
            Poll::Ready(())
        }));
        Handle { mailbox: poster, status, events }
    }

    /// Does the I/O of the current state, and then makes any transition that is due.
    fn step(&mut self, mut state: State, cx: &mut Context<'_>) -> Step {
        self.poll_stragglers(cx);
        let exchanged = match &mut state {
            State::Serving(connection) | State::Seeking { connection, .. } => {
                self.exchange(connection, true, cx)
            }
            State::Flushing { connection, .. }
            | State::Reseating { connection, .. }
            | State::Leaving { connection, .. } => self.exchange(connection, false, cx),
            State::Joining { .. } | State::Reconnecting(_) | State::Ending(_) => Ok(()),
        };
        match (state, exchanged) {
            (_, Err(Disconnect::Closed)) => Step::Closed,
            (State::Leaving { connection, seat, .. }, Err(Disconnect::Moved)) => {
                self.keep_seat(*connection, *seat)
            }
            (
                State::Serving(connection)
                | State::Seeking { connection, .. }
                | State::Flushing { connection, .. }
                | State::Reseating { connection, .. }
                | State::Leaving { connection, .. },
                Err(disconnect),
            ) => match disconnect {
                Disconnect::ClosedByServer(message) => {
                    self.after_goodbye(*connection);
                    self.end(CallError::ClosedByServer(message))
                }
                Disconnect::Lost(cause) => self.lose_server(*connection, cause),
                Disconnect::Moved if let Some(owner) = connection.next_owner.clone() => {
                    self.follow_key(*connection, owner)
                }
                Disconnect::Closed | Disconnect::Moved => {
                    self.lose_server(*connection, Loss::Broken("a goodbye came out of turn".into()))
                }
            },

            (State::Serving(connection), _) => self.serving(connection, cx),
            (State::Seeking { connection, cause, pick, search }, _) => {
                self.seeking(connection, cause, pick, search, cx)
            }
            (State::Flushing { connection, cause, pick, seat, expiry }, _) => {
                self.flushing(connection, cause, pick, seat, expiry, cx)
            }
            (State::Reseating { connection, cause, search }, _) => {
                self.reseating(connection, cause, search, cx)
            }
            (State::Leaving { connection, seat, deadline }, _) => {
                self.leaving(connection, seat, deadline, cx)
            }
            (State::Joining { old, welcome }, _) => self.joining(old, welcome, cx),
            (State::Reconnecting(outage), _) => self.reconnecting(outage, cx),
            (State::Ending(cause), _) => self.ending(cause, cx),
        }
    }

    /// Takes new calls from the mailbox, and ends those that are late. Ready when the application is done with the
    /// session.
    fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let (intent, any_dropped) = self.mailbox.collect(cx, |new| self.calls.enqueue(new));
        if any_dropped {
            self.calls.forget_dropped();
            self.any_dropped = true;
        }
        match intent {
            Intent::KeepOpen => {}
            Intent::Close => self.closing = true,
            Intent::Abandon => return Poll::Ready(()),
        }
        poll_deadlines(&mut self.calls, &mut self.timer, cx);
        if self.is_done() { Poll::Ready(()) } else { Poll::Pending }
    }

    fn is_done(&self) -> bool {
        self.closing && self.calls.is_empty() && self.stragglers.is_empty()
    }

    /// Reads and writes all that it can, and has the task woken when it can do more. New requests are sent only if
    /// `may_send` is set.
    fn exchange(
        &mut self,
        connection: &mut Connection,
        may_send: bool,
        cx: &mut Context<'_>,
    ) -> Result<(), Disconnect> {
        let now = Instant::now();
        // Reading comes first, so that no request is written to a server already known to be gone.
        let listening = self.read(connection, now, cx);
        self.retry(now);
        self.calls.poll_streams(cx, |frame| connection.placed.link.queue(frame));
        let abandoned = self.poll_closed(cx).is_ready();
        self.report_to_breaker(connection.server(), now);
        let listening = listening?;
        if mem::take(&mut self.any_dropped) {
            self.calls.cancel_dropped(|cancel| connection.placed.link.queue(cancel));
        }
        if may_send {
            self.send(connection, now);
        }
        if abandoned || self.is_done() {
            return Err(Disconnect::Closed);
        }
        if self.calls.is_blocked(now) {
            return Err(Disconnect::Lost(Loss::Broken(BLOCKED.into())));
        }
        Ok(connection.placed.link.drive(cx, listening)?)
    }

    /// Handles the frames that have arrived. Returns false if it has stopped reading because the application is behind
    /// with its events.
    fn read(
        &mut self,
        connection: &mut Connection,
        now: Instant,
        cx: &mut Context<'_>,
    ) -> Result<bool, Disconnect> {
        let lost = |loss| Err(Disconnect::Lost(loss));
        while self.events.poll_room(cx).is_ready() {
            let Poll::Ready(frame) = connection.placed.link.poll_recv(cx)? else {
                return Ok(true);
            };
            self.placer.metrics().count_received(&frame);
            match frame {
                Frame::Push(payload) => self.events.emit(Event::Push(payload)),
                Frame::Reply { status: Status::CutOff, .. } if !self.calls.is_concurrent() => {
                    connection.cut_off = self.calls.end_of_oldest();
                }
                Frame::Reply { id, status, payload } => {
                    if !self.calls.answer(id, status, payload, now) {
                        return lost(Loss::Broken("a reply came out of turn".into()));
                    }
                }
                Frame::Running(id) if self.calls.outlast_goodbye(id) => {}
                Frame::State(state) => {
                    self.identity.state = state;
                    connection.has_left_state = true;
                }
                Frame::Move { level, load } => connection.offer = Some(Offer { level, load }),
                Frame::CatchUp => self.events.emit(Event::CatchUp),
                Frame::Follow { ticket, owner }
                    if let (Some(key), Ok(owner)) = (&mut self.identity.key, owner.parse()) =>
                {
                    key.ticket = ticket;
                    connection.next_owner = Some(owner);
                }
                Frame::Goodbye { reason, message } => {
                    return Err(Disconnect::after(reason, message));
                }
                frame => {
                    if !self.calls.feed_stream(frame) {
                        return lost(Loss::Broken("an unexpected frame came".into()));
                    }
                }
            }
        }
        Ok(false)
    }

    /// Makes `placed` the session's server, and returns the state that serves it.
    fn switch_to(&mut self, placed: Placed, event: impl FnOnce(Address) -> Event) -> Step {
        self.status.send_replace(SessionStatus::connected(&placed));
        self.calls.set_capabilities(placed.capabilities);
        self.identity.needs_owner |= placed.capabilities.has(Feature::Keyed);
        self.events.skips = self.identity.needs_owner;
        let connection = Connection::new(placed);
        self.events.emit(event(connection.server().clone()));
        Step::Next(State::Serving(connection))
    }
}

impl Disconnect {
    fn after(reason: GoodbyeReason, message: String) -> Self {
        match reason {
            GoodbyeReason::Moved => Self::Moved,
            GoodbyeReason::Closed => Self::ClosedByServer(message),
            GoodbyeReason::Draining => Self::Lost(Loss::Drained),
            _ => Self::Lost(Loss::Dismissed(message)),
        }
    }
}

impl From<LinkError> for Disconnect {
    fn from(error: LinkError) -> Self {
        Self::Lost(match error {
            LinkError::Silent(silence) => Loss::Silent(silence),
            other => Loss::Broken(other.to_string()),
        })
    }
}
