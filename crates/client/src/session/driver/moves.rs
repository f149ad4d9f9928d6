//! A move, make before break: take a seat, let the replies arrive, leave, and keep the seat.
//!
//! No request is with a server when the session changes hands, so none can fail or run twice. The old
//! handler is gone before the new one is made, so the new one gets its very last state.
//!
//! The exception is a concurrent session that must leave. Its slow calls stay behind as stragglers.

use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};
use zklb_balance::{MoveDecision, Offer, Pick};
use zklb_registry::Address;
use zklb_wire::{Feature, Frame};

use super::Driver;
use super::state::{Connection, Motive, SeatSearch, State, Step, Tie, Timer};
use crate::error::{CallError, ConnectError, Loss};
use crate::metrics::Metric;
use crate::placement::claim::Claim;
use crate::placement::dial::{Placed, Seat};
use crate::session::calls::SLOW_AFTER;
use crate::session::events::Event;

/// A seat expires, so one that has waited this long for a slow handler is given back.
const SEAT_KEPT_FOR: Duration = Duration::from_secs(1);
/// How long a server whose breaker is open gets to answer a leave.
const FLEE_WITHIN: Duration = Duration::from_secs(1);

impl Driver {
    /// Begins a move that the roster advises, or else one that the server has offered.
    pub(super) fn serving(
        &mut self,
        mut connection: Box<Connection>,
        cx: &mut Context<'_>,
    ) -> Step {
        if connection.wakeup.as_mut().is_none_or(|wakeup| wakeup.poll_unpin(cx).is_ready()) {
            if connection.tie == Some(Tie::Policy) && self.tie() != connection.tie {
                self.decline(&mut connection);
            }
            return match self.take_advice(&mut connection) {
                Some((motive, pick)) => self.seek(connection, motive, pick),
                // The advice may let calls go that were held back, and the new wake-up has yet to be polled.
                None => Step::Next(State::Serving(connection)),
            };
        }
        match connection.offer.take() {
            None if connection.tie == Some(Tie::SlowCall) && self.tie() != connection.tie => {
                self.stay(connection, Motive::Offered)
            }
            None => Step::Wait(State::Serving(connection)),
            Some(offer) if offer != Offer::ANYWHERE && self.tie().is_some() => {
                self.stay(connection, Motive::Offered)
            }
            Some(offer) => {
                let pick = self.affinity.pick().leaving(connection.server().clone(), offer);
                self.seek(connection, Motive::Offered, pick)
            }
        }
    }

    pub(super) fn seeking(
        &mut self,
        connection: Box<Connection>,
        motive: Motive,
        pick: Box<Pick<Address>>,
        mut search: SeatSearch,
        cx: &mut Context<'_>,
    ) -> Step {
        match search.poll_unpin(cx) {
            Poll::Pending => Step::Wait(State::Seeking { connection, motive, pick, search }),
            Poll::Ready(None) => self.stay(connection, motive),
            Poll::Ready(seat) => {
                let patience = if self.calls.is_concurrent() { SLOW_AFTER } else { SEAT_KEPT_FOR };
                let seat = seat.map(Box::new);
                let expiry = Box::pin(sleep(patience));
                Step::Next(State::Flushing { connection, motive, pick, seat, expiry })
            }
        }
    }

    pub(super) fn flushing(
        &mut self,
        connection: Box<Connection>,
        motive: Motive,
        pick: Box<Pick<Address>>,
        seat: Option<Box<Seat>>,
        mut expiry: Timer,
        cx: &mut Context<'_>,
    ) -> Step {
        let is_patient = expiry.poll_unpin(cx).is_pending();
        if self.calls.is_concurrent() {
            if is_patient && self.calls.any_recent(Instant::now()) {
                return Step::Wait(State::Flushing { connection, motive, pick, seat, expiry });
            }
            let may_go =
                !self.calls.any_awaited() || pick.must_leave() || motive == Motive::Fleeing;
            return match seat.filter(|_| may_go) {
                Some(seat) => Self::leave(connection, motive, seat),
                None => self.stay(connection, motive),
            };
        }
        let seat = seat.filter(|_| is_patient);
        if !self.calls.any_sent() {
            return match seat {
                Some(seat) => Self::leave(connection, motive, seat),
                None => {
                    Step::Next(State::Reseating { connection, motive, search: self.search(*pick) })
                }
            };
        }
        // Replies that nobody awaits may never come. Only a trip is worth leaving without them, since
        // their requests may then run after later ones.
        if !self.calls.any_awaited() {
            if self.placer.discovery().roster.lock().has_tripped(connection.server()) {
                return self.lose(*connection, Loss::Tripped);
            } else if seat.is_none() {
                return self.stay(connection, motive);
            }
        }
        Step::Wait(State::Flushing { connection, motive, pick, seat, expiry })
    }

    pub(super) fn reseating(
        &mut self,
        connection: Box<Connection>,
        motive: Motive,
        mut search: SeatSearch,
        cx: &mut Context<'_>,
    ) -> Step {
        match search.poll_unpin(cx) {
            Poll::Pending => Step::Wait(State::Reseating { connection, motive, search }),
            Poll::Ready(None) => self.stay(connection, motive),
            Poll::Ready(Some(seat)) => Self::leave(connection, motive, seat.into()),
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
            return self.lose(*connection, Loss::Tripped);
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
        // Calls time out meanwhile. An end of the session can wait until it has its server.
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
                self.arrive(placed, |to| Event::Moved { from, to })
            }
        }
    }

    fn take_advice(&mut self, connection: &mut Connection) -> Option<(Motive, Pick<Address>)> {
        let mut roster = self.placer.discovery().roster.lock();
        let advice = self.affinity.decide(&roster, connection.server());
        connection.wakeup = Some(roster.wakeup(!matches!(advice, MoveDecision::Stay)));
        connection.stranded = matches!(advice, MoveDecision::Blocked);
        match advice {
            MoveDecision::Return(_) if self.calls.any_slow(Instant::now()) => None,
            // Only the agreement on a key, which the application has asked for, is worth a handler's memory.
            MoveDecision::Return(_)
                if !self.is_portable(connection) && !roster.rules().keys_agree() =>
            {
                None
            }
            MoveDecision::Return(pick) => Some((Motive::Returning, pick)),
            MoveDecision::Evacuate(pick) => Some((Motive::Fleeing, pick)),
            MoveDecision::Stay | MoveDecision::Wait | MoveDecision::Blocked => None,
        }
    }

    /// Whether the next handler would know all that this one does.
    fn is_portable(&self, connection: &Connection) -> bool {
        !connection.placed.capabilities.has(Feature::Stateful)
            || connection.has_left_state
            || !self.identity.state.is_empty()
    }

    fn seek(&self, connection: Box<Connection>, motive: Motive, pick: Pick<Address>) -> Step {
        Step::Next(State::Seeking {
            connection,
            motive,
            search: self.search(pick.clone()),
            pick: pick.into(),
        })
    }

    fn search(&self, pick: Pick<Address>) -> SeatSearch {
        let placer = self.placer.clone();
        let identity = self.identity.clone();
        async move { placer.seat(identity, pick).await }.boxed()
    }

    fn leave(mut connection: Box<Connection>, motive: Motive, seat: Box<Seat>) -> Step {
        connection.placed.link.queue(Frame::Leave);
        let deadline = (motive == Motive::Fleeing).then(|| Box::pin(sleep(FLEE_WITHIN)));
        Step::Next(State::Leaving { connection, seat, deadline })
    }

    /// Gives the move up.
    fn stay(&self, mut connection: Box<Connection>, motive: Motive) -> Step {
        match motive {
            Motive::Offered => self.decline(&mut connection),
            Motive::Returning => {}
            Motive::Fleeing => connection.stranded = true,
        }
        Step::Next(State::Serving(connection))
    }

    /// Tells the server that the session stays, and whether further offers are of any use.
    fn decline(&self, connection: &mut Connection) {
        connection.tie = self.tie();
        connection.placed.link.queue(Frame::Stay { bound: connection.tie.is_some() });
    }

    fn tie(&self) -> Option<Tie> {
        if self.placer.discovery().is_bound() {
            return Some(Tie::Policy);
        }
        self.calls.any_slow(Instant::now()).then_some(Tie::SlowCall)
    }
}
