//! The roster under its lock, and the wake-ups that tell sessions when to ask its advice again.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use zklb_balance::{BreakerState, Roster};
use zklb_log::{info, warn};
use zklb_registry::Address;

/// Completes when a session should ask the roster's advice again.
pub(crate) type Wakeup = Pin<Box<WaitForCancellationFutureOwned>>;

struct RosterCell {
    roster: Roster<Address>,
    /// Cancelled and replaced whenever the roster has news.
    news: CancellationToken,
    /// A child of `news`, while any session has asked to be reminded.
    reminder: Option<CancellationToken>,
    trips: u64,
}

#[derive(Clone)]
pub(crate) struct SharedRoster(Arc<Mutex<RosterCell>>);

impl SharedRoster {
    pub(crate) fn new(roster: Roster<Address>) -> Self {
        let news = CancellationToken::new();
        Self(Arc::new(Mutex::new(RosterCell { roster, news, reminder: None, trips: 0 })))
    }

    pub(crate) fn lock(&self) -> Locked<'_> {
        Locked(self.0.lock())
    }
}

/// Wakes the sessions as it unlocks, if the roster has news.
pub(crate) struct Locked<'a>(MutexGuard<'a, RosterCell>);

impl Locked<'_> {
    /// A wake-up at the next news or, if `remind` is set, at the next reminder if that is sooner.
    pub(crate) fn wakeup(&mut self, remind: bool) -> Wakeup {
        let RosterCell { news, reminder, .. } = &mut *self.0;
        let token = if remind { reminder.get_or_insert_with(|| news.child_token()) } else { news };
        // Polling a token takes its lock, so each session has a token of its own.
        Box::pin(token.child_token().cancelled_owned())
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
        let Some(verdicts) = self.take_changes() else { return };
        for (server, state) in verdicts {
            if state == BreakerState::Closed {
                info!("the breaker for {server} has closed");
            } else {
                warn!("the breaker for {server} has opened");
                self.0.trips += 1;
            }
        }
        self.0.reminder = None;
        mem::take(&mut self.0.news).cancel();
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
