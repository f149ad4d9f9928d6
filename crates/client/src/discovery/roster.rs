//! The roster under its lock, and the wake-ups that tell sessions to reconsider where they belong.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tracing::Span;
use zklb_balance::{BreakerState, Roster};
use zklb_log::{info, warn};
use zklb_registry::Address;

/// Completes when a session should [decide](zklb_balance::Affinity::decide) again whether to move.
pub(crate) type Wakeup = Pin<Box<WaitForCancellationFutureOwned>>;

struct RosterCell {
    roster: Roster<Address>,
    /// Cancelled and replaced whenever the roster reports changes.
    changed: CancellationToken,
    /// A child of `changed` that is also cancelled periodically. It exists while any session is waiting to move.
    reminder: Option<CancellationToken>,
    trips: u64,
    /// The span of the roster's owner, since a relay's threads are in none.
    span: Span,
}

#[derive(Clone)]
pub(crate) struct SharedRoster(Arc<Mutex<RosterCell>>);

impl SharedRoster {
    pub(crate) fn new(roster: Roster<Address>) -> Self {
        let changed = CancellationToken::new();
        let span = Span::current();
        Self(Arc::new(Mutex::new(RosterCell { roster, changed, reminder: None, trips: 0, span })))
    }

    pub(crate) fn lock(&self) -> Locked<'_> {
        Locked(self.0.lock())
    }
}

/// The locked roster. Dropping it wakes the sessions if the roster has changed.
pub(crate) struct Locked<'a>(MutexGuard<'a, RosterCell>);

impl Locked<'_> {
    /// A wake-up at the roster's next change. With `remind`, it comes at the next periodic reminder if that is
    /// sooner.
    pub(crate) fn wakeup(&mut self, remind: bool) -> Wakeup {
        let RosterCell { changed, reminder, .. } = &mut *self.0;
        let token =
            if remind { reminder.get_or_insert_with(|| changed.child_token()) } else { changed };
        // Polling a token takes its lock, so each session has a token of its own.
        Box::pin(token.child_token().cancelled_owned())
    }

    /// Enters the span of the roster's owner, for a line that may be logged on a relay's thread.
    pub(crate) fn enter_span(&self) -> tracing::span::EnteredSpan {
        self.0.span.clone().entered()
    }

    /// Takes the token that wakes the sessions which have asked for a reminder, if any has.
    pub(crate) fn take_reminder(&mut self) -> Option<CancellationToken> {
        self.0.reminder.take()
    }

    /// How often a closed breaker has opened.
    #[cfg(feature = "metrics")]
    pub(crate) fn trips(&self) -> u64 {
        self.0.trips
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let Some(breakers) = self.take_changes() else { return };
        for (server, state) in breakers {
            let _span = self.enter_span();
            if state == BreakerState::Closed {
                info!("the breaker for {server} has closed");
            } else {
                warn!("the breaker for {server} has opened");
                self.0.trips += 1;
            }
        }
        self.0.reminder = None;
        mem::take(&mut self.0.changed).cancel();
    }
}

impl Deref for Locked<'_> {
    type Target = Roster<Address>;

    fn deref(&self) -> &Self::Target {
        &self.0.roster
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0.roster
    }
}
