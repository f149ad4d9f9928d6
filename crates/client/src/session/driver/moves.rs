//! A planned change of server, make before break. The session takes a seat on another server, waits for its outstanding
//! replies, leaves the old server, and then keeps the seat. A seat is a reservation: the new server counts the session,
//! but makes no handler yet.
//!
//! No request is outstanding when the session changes servers, so none can fail or run twice. The old handler is
//! dropped before the new one is made, so the new one gets its very last state.
//!
//! The exception is a concurrent session that must leave. Its slow calls stay behind on the old connection, as
//! stragglers.

use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};
use zklb_balance::{MoveDecision, Offer, Pick};
use zklb_registry::Address;
use zklb_wire::{Feature, Frame};

use super::Driver;
use super::state::{BoundBy, Connection, MoveCause, SeatSearch, State, Step, Timer};
use crate::error::{CallError, ConnectError, Loss};
use crate::metrics::Metric;
use crate::placement::claim::Claim;
use crate::placement::dial::{Placed, Seat};
use crate::session::calls::SLOW_AFTER;
use crate::session::events::Event;

/// How long an ordered session holds a seat while it waits for replies. The server would let the seat expire, so the
/// session gives it back first.
const SEAT_KEPT_FOR: Duration = Duration::from_secs(1);
/// How long a server whose breaker is open gets to answer a leave.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

impl Driver {
    /// Begins a move that the roster calls for, or else one that the server has offered.
    pub(super) fn serving(
        &mut self,
        mut connection: Box<Connection>,
        cx: &mut Context<'_>,
    ) -> Step {
        if connection.wakeup.as_mut().is_none_or(|wakeup| wakeup.poll_unpin(cx).is_ready()) {
            if connection.bound_by == Some(BoundBy::Policy)
                && self.bound_by() != connection.bound_by
            {
                self.decline(&mut connection);
            }
            return match self.decide_move(&mut connection) {
                Some((cause, pick)) => self.seek(connection, cause, pick),
                // The decision may let calls go that were held back, and the new wake-up has yet to be polled.
                None => Step::Next(State::Serving(connection)),
            };
        }
        match connection.offer.take() {
            None if connection.bound_by == Some(BoundBy::SlowCall)
                && self.bound_by() != connection.bound_by =>
            {
                self.stay(connection, MoveCause::Offered)
            }
            None => Step::Wait(State::Serving(connection)),
            Some(offer) if offer != Offer::ANYWHERE && self.bound_by().is_some() => {
                self.stay(connection, MoveCause::Offered)
            }
            Some(offer) => {
                let pick = self.affinity.pick().leaving(connection.server().clone(), offer);
                self.seek(connection, MoveCause::Offered, pick)
            }
        }
    }

    pub(super) fn seeking(
        &mut self,
        connection: Box<Connection>,
        cause: MoveCause,
        pick: Box<Pick<Address>>,
        mut search: SeatSearch,
        cx: &mut Context<'_>,
    ) -> Step {
        match search.poll_unpin(cx) {
            Poll::Pending => Step::Wait(State::Seeking { connection, cause, pick, search }),
            Poll::Ready(None) => self.stay(connection, cause),
            Poll::Ready(seat) => {
                let wait = if self.calls.is_concurrent() { SLOW_AFTER } else { SEAT_KEPT_FOR };
                let seat = seat.map(Box::new);
                let expiry = Box::pin(sleep(wait));
                Step::Next(State::Flushing { connection, cause, pick, seat, expiry })
            }
        }
    }

    pub(super) fn flushing(
        &mut self,
        connection: Box<Connection>,
        cause: MoveCause,
        pick: Box<Pick<Address>>,
        seat: Option<Box<Seat>>,
        mut expiry: Timer,
        cx: &mut Context<'_>,
    ) -> Step {
        let has_time = expiry.poll_unpin(cx).is_pending();
        if self.calls.is_concurrent() {
            if has_time && self.calls.any_recent(Instant::now()) {
                return Step::Wait(State::Flushing { connection, cause, pick, seat, expiry });
            }
            let may_go =
                !self.calls.any_awaited() || pick.must_leave() || cause == MoveCause::BreakerOpen;
            return match seat.filter(|_| may_go) {
                Some(seat) => Self::leave(connection, cause, seat),
                None => self.stay(connection, cause),
            };
        }
        let seat = seat.filter(|_| has_time);
        if !self.calls.any_sent() {
            return match seat {
                Some(seat) => Self::leave(connection, cause, seat),
                None => {
                    Step::Next(State::Reseating { connection, cause, search: self.search(*pick) })
                }
            };
        }
        // Replies that nobody awaits may never come. The session leaves without them only if the server's breaker is
        // open, because their requests may then run after later ones.
        if !self.calls.any_awaited() {
            if self.placer.discovery().roster.lock().has_tripped(connection.server()) {
                return self.lose_server(*connection, Loss::Tripped);
            } else if seat.is_none() {
                return self.stay(connection, cause);
            }
        }
        Step::Wait(State::Flushing { connection, cause, pick, seat, expiry })
    }

    pub(super) fn reseating(
        &mut self,
        connection: Box<Connection>,
        cause: MoveCause,
        mut search: SeatSearch,
        cx: &mut Context<'_>,
    ) -> Step {
        match search.poll_unpin(cx) {
            Poll::Pending => Step::Wait(State::Reseating { connection, cause, search }),
            Poll::Ready(None) => self.stay(connection, cause),
            Poll::Ready(Some(seat)) => Self::leave(connection, cause, seat.into()),
        }
    }

    pub(super) fn leaving(
        &mut self,
        connection: Box<Connection>,
        seat: Box<Seat>,
        mut deadline: Option<Timer>,
        cx: &mut Context<'_>,
    ) -> Step {
        if deadline.as_mut().is_some_and(|deadline| deadline.poll_unpin(cx).is_ready()) {
            return self.lose_server(*connection, Loss::Tripped);
        }
        Step::Wait(State::Leaving { connection, seat, deadline })
    }

    pub(super) fn keep_seat(&mut self, old: Connection, seat: Seat) -> Step {
        let identity = self.identity.clone();
        let metrics = self.placer.metrics().clone();
        let welcome = async move { seat.keep(identity, &metrics).await }.boxed();
        Step::Next(State::Joining { old: self.after_goodbye(old).into(), welcome })
    }

    pub(super) fn joining(
        &mut self,
        old: Box<Claim>,
        mut welcome: BoxFuture<'static, Result<Placed, ConnectError>>,
        cx: &mut Context<'_>,
    ) -> Step {
        // This lets calls time out meanwhile. If the application has closed the session, that is handled in the next
        // state.
        let _ = self.poll_closed(cx);
        match welcome.poll_unpin(cx) {
            Poll::Pending => Step::Wait(State::Joining { old, welcome }),
            Poll::Ready(Err(ConnectError::Denied(message))) => self.end(CallError::Denied(message)),
            Poll::Ready(Err(error)) => {
                self.fail_over(*old, Loss::Broken(format!("a move failed, because {error}")))
            }
            Poll::Ready(Ok(placed)) => {
                let from = old.server.clone();
                drop(old);
                self.placer.metrics().record(Metric::Moved);
                self.switch_to(placed, |to| Event::Moved { from, to })
            }
        }
    }

    /// Asks the roster whether the session should move, and arranges to be woken when the answer may change.
    fn decide_move(&mut self, connection: &mut Connection) -> Option<(MoveCause, Pick<Address>)> {
        let mut roster = self.placer.discovery().roster.lock();
        // A session can be nowhere but on the owner of its key.
        let decision = match self.identity.needs_owner {
            true => MoveDecision::Stay,
            false => self.affinity.decide(&roster, connection.server()),
        };
        connection.wakeup = Some(roster.wakeup(!matches!(decision, MoveDecision::Stay)));
        connection.stranded = matches!(decision, MoveDecision::Blocked);
        match decision {
            MoveDecision::Return(_) if self.calls.any_slow(Instant::now()) => None,
            // A move would lose what the handler remembers. That is worth it only to bring the sessions of one key
            // together, which the application has asked for.
            MoveDecision::Return(_)
                if !self.is_portable(connection) && !roster.rules().keys_agree() =>
            {
                None
            }
            MoveDecision::Return(pick) => Some((MoveCause::Affinity, pick)),
            MoveDecision::Evacuate(pick) => Some((MoveCause::BreakerOpen, pick)),
            MoveDecision::Stay | MoveDecision::Wait | MoveDecision::Blocked => None,
        }
    }

    /// Whether a move would lose nothing, because the server is stateless or the handler has left its state with the
    /// client.
    fn is_portable(&self, connection: &Connection) -> bool {
        !connection.placed.capabilities.has(Feature::Stateful)
            || connection.has_left_state
            || !self.identity.state.is_empty()
    }

    fn seek(&self, connection: Box<Connection>, cause: MoveCause, pick: Pick<Address>) -> Step {
        Step::Next(State::Seeking {
            connection,
            cause,
            search: self.search(pick.clone()),
            pick: pick.into(),
        })
    }

    fn search(&self, pick: Pick<Address>) -> SeatSearch {
        let placer = self.placer.clone();
        let identity = self.identity.clone();
        async move { placer.seat(identity, pick).await }.boxed()
    }

    fn leave(mut connection: Box<Connection>, cause: MoveCause, seat: Box<Seat>) -> Step {
        connection.placed.link.queue(Frame::Leave);
        let deadline = (cause == MoveCause::BreakerOpen).then(|| Box::pin(sleep(LEAVE_TIMEOUT)));
        Step::Next(State::Leaving { connection, seat, deadline })
    }

    /// Gives the move up, and goes on with the current server.
    fn stay(&self, mut connection: Box<Connection>, cause: MoveCause) -> Step {
        match cause {
            MoveCause::Offered => self.decline(&mut connection),
            MoveCause::Affinity => {}
            MoveCause::BreakerOpen => connection.stranded = true,
        }
        Step::Next(State::Serving(connection))
    }

    /// Tells the server that the session stays, and whether further offers are of any use.
    fn decline(&self, connection: &mut Connection) {
        connection.bound_by = self.bound_by();
        connection.placed.link.queue(Frame::Stay { bound: connection.bound_by.is_some() });
    }

    fn bound_by(&self) -> Option<BoundBy> {
        if self.placer.discovery().is_bound() {
            return Some(BoundBy::Policy);
        }
        self.calls.any_slow(Instant::now()).then_some(BoundBy::SlowCall)
    }
}
