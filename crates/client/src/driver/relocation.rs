//! A move, make before break: take a seat, let the replies arrive, leave, and keep the seat.
//!
//! No request is with a server when the session changes hands, so none can fail or run twice. The old
//! handler is gone before the new one is made, so the new one gets its very last state.

use std::future::{pending, poll_fn};
use std::mem;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::sleep;
use zklb_balance::{Advice, Offer, Pick};
use zklb_registry::Address;
use zklb_wire::Frame;

use super::{Driver, End};
use crate::dial::{Placed, Seat};
use crate::events::{Event, Loss};

/// A seat expires, so one that has waited this long for a slow handler is given back.
const SEAT_KEPT_FOR: Duration = Duration::from_secs(1);
/// How long a server whose breaker is open gets to answer a leave.
const FLEE_WITHIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Motive {
    Offered,
    Returning,
    Fleeing,
}

pub(super) type Errand = (Motive, Box<Pick<Address>>);

impl Driver {
    /// The next move to try: one that the roster advises, or else one that the server has offered.
    pub(super) fn poll_errand(
        &mut self,
        cx: &mut Context<'_>,
        placed: &mut Placed,
    ) -> Option<Errand> {
        if self.ring.as_mut().is_none_or(|ring| ring.as_mut().poll(cx).is_ready()) {
            // The advice may let calls go that were held back, and the new ring has yet to be polled.
            cx.waker().wake_by_ref();
            if self.said_bound && !self.placer.view.is_tied() {
                self.stay(placed);
            }
            if let errand @ Some(_) = self.take_advice(&placed.claim.server) {
                return errand;
            }
        }
        let offer = self.offer.take()?;
        if offer != Offer::ANYWHERE && self.placer.view.is_tied() {
            cx.waker().wake_by_ref();
            self.stay(placed);
            return None;
        }
        Some((
            Motive::Offered,
            self.affinity.pick().leaving(placed.claim.server.clone(), offer).into(),
        ))
    }

    fn take_advice(&mut self, server: &Address) -> Option<Errand> {
        let mut roster = self.placer.view.roster.lock();
        let advice = self.affinity.advise(&roster, server);
        self.ring = Some(roster.listen(!matches!(advice, Advice::Stay)));
        self.stranded = matches!(advice, Advice::Stranded);
        match advice {
            Advice::Return(pick) => Some((Motive::Returning, pick.into())),
            Advice::Flee(pick) => Some((Motive::Fleeing, pick.into())),
            Advice::Stay | Advice::Wait | Advice::Stranded => None,
        }
    }

    fn stay(&mut self, placed: &mut Placed) {
        self.said_bound = self.placer.view.is_tied();
        placed.link.queue(Frame::Stay { bound: self.said_bound });
    }

    /// Replaces `placed`, unless there is no seat to be had.
    pub(super) async fn relocate(
        &mut self,
        placed: &mut Placed,
        (motive, pick): Errand,
    ) -> Result<(), End> {
        let Some(seat) = self.prepare(placed, *pick).await? else {
            match motive {
                Motive::Offered => self.stay(placed),
                Motive::Returning => {}
                Motive::Fleeing => self.stranded = true,
            }
            return Ok(());
        };
        placed.link.queue(Frame::Leave);
        let patience = async {
            if motive == Motive::Fleeing { sleep(FLEE_WITHIN).await } else { pending().await }
        };
        match self.hold_during(placed, patience).await {
            Err(End::Released) => {}
            Err(end) => return Err(end),
            Ok(()) => return Err(End::Lost(Loss::Tripped)),
        }
        let failed = |error| End::Lost(Loss::Broken(format!("a move failed, because {error}")));
        let mut keep = pin!(seat.keep(self.state.clone()));
        let next = poll_fn(|cx| {
            // Calls time out meanwhile. An end of the session can wait until it has its server.
            let _ = self.poll_done(cx);
            keep.as_mut().poll(cx)
        });
        let next = next.await.map_err(failed)?;

        let from = mem::replace(placed, next).claim.server.clone();
        let to = self.arrive(placed);
        self.placer.meters.get().inspect(|meters| meters.moves.inc());
        self.outlet.emit(Event::Moved { from, to });
        Ok(())
    }

    /// Ends with a fresh seat and no reply outstanding, unless there is no seat to be had.
    async fn prepare(
        &mut self,
        placed: &mut Placed,
        pick: Pick<Address>,
    ) -> Result<Option<Seat>, End> {
        let (placer, id) = (self.placer.clone(), self.id);
        let search = || placer.seat(id, pick.clone());
        let Some(seat) = self.hold_during(placed, search()).await? else { return Ok(None) };

        self.leaving = true;
        let (mut seat, mut expiry) = (Some(seat), pin!(sleep(SEAT_KEPT_FOR)));
        let has_tripped =
            |placed: &Placed| placer.view.roster.lock().has_tripped(&placed.claim.server);
        self.hold_until(placed, |this, cx, placed| {
            if expiry.as_mut().poll(cx).is_ready() {
                seat = None;
            }
            let gives_up = || !this.calls.any_awaited() && (seat.is_none() || has_tripped(placed));
            (!this.calls.any_sent() || gives_up()).then_some(())
        })
        .await?;
        // Replies that nobody awaits may never come. Only a trip is worth leaving without them, since
        // their requests may then run after later ones.
        match seat {
            _ if self.calls.any_sent() && has_tripped(placed) => Err(End::Lost(Loss::Tripped)),
            _ if self.calls.any_sent() => Ok(None),
            Some(seat) => Ok(Some(seat)),
            None => self.hold_during(placed, search()).await,
        }
    }

    async fn hold_during<T>(
        &mut self,
        placed: &mut Placed,
        work: impl Future<Output = T>,
    ) -> Result<T, End> {
        let mut work = pin!(work);
        self.hold_until(placed, |_, cx, _| match work.as_mut().poll(cx) {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => None,
        })
        .await
    }
}
