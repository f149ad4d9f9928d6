//! A move, make before break: take a seat, let the replies arrive, leave, and keep the seat.
//!
//! No request is with a server when the session changes hands, so none can fail or run twice. The old
//! handler is gone before the new one is made, so the new one gets its very last state.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use tokio::time::sleep;
use zklb_balance::Offer;
use zklb_wire::Frame;

use super::{Driver, End};
use crate::dial::{Placed, Seat};
use crate::events::{Event, Loss};

/// A seat expires, so one that has waited this long for a slow handler is given back.
const SEAT_KEPT_FOR: Duration = Duration::from_secs(1);

impl Driver {
    /// Replaces `placed`, or declines the offer.
    pub(super) async fn relocate(&mut self, placed: &mut Placed, offer: Offer) -> Result<(), End> {
        let Some(seat) = self.prepare(placed, offer).await? else {
            placed.link.queue(Frame::Stay { bound: self.placer.view.is_tied() });
            return Ok(());
        };
        placed.link.queue(Frame::Leave);
        let Err(end) = self.hold_during(placed, pending::<Infallible>()).await;
        let End::Released = end else { return Err(end) };
        let failed = |error| End::Lost(Loss::Broken(format!("a move failed, because {error}")));
        let next = seat.keep(self.state.clone()).await.map_err(failed)?;

        let (from, to) = (placed.claim.server.clone(), next.claim.server.clone());
        *placed = next;
        self.server.send_replace(Some(to.clone()));
        self.placer.meters.get().inspect(|meters| meters.moves.inc());
        self.outlet.emit(Event::Moved { from, to });
        Ok(())
    }

    /// Ends with a fresh seat and no reply outstanding, unless there is no seat to be had.
    async fn prepare(&mut self, placed: &mut Placed, offer: Offer) -> Result<Option<Seat>, End> {
        let (placer, id, from) = (self.placer.clone(), self.id, placed.claim.server.clone());
        let search = || placer.seat(id, from.clone(), offer);
        let Some(seat) = self.hold_during(placed, search()).await? else { return Ok(None) };

        self.leaving = true;
        let (mut seat, mut expiry) = (Some(seat), pin!(sleep(SEAT_KEPT_FOR)));
        self.hold_until(placed, |this, cx| {
            if expiry.as_mut().poll(cx).is_ready() {
                seat = None;
            }
            (!this.calls.any_sent()).then_some(())
        })
        .await?;
        if seat.is_some() { Ok(seat) } else { self.hold_during(placed, search()).await }
    }

    async fn hold_during<T>(
        &mut self,
        placed: &mut Placed,
        work: impl Future<Output = T>,
    ) -> Result<T, End> {
        let mut work = pin!(work);
        self.hold_until(placed, |_, cx| match work.as_mut().poll(cx) {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => None,
        })
        .await
    }
}
