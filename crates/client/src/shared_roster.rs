//! The roster under its lock, and the bell that tells sessions when to ask its advice again.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use zklb_balance::{BreakerState, Roster};
use zklb_log::{info, warn};
use zklb_registry::Address;

/// Ends when the bell rings.
pub(crate) type Ring = Pin<Box<WaitForCancellationFutureOwned>>;

struct State {
    roster: Roster<Address>,
    news: CancellationToken,
    /// A child of `news`, while any session has asked to be reminded.
    reminder: Option<CancellationToken>,
    trips: u64,
}

#[derive(Clone)]
pub(crate) struct SharedRoster(Arc<Mutex<State>>);

impl SharedRoster {
    pub(crate) fn new(roster: Roster<Address>) -> Self {
        let news = CancellationToken::new();
        Self(Arc::new(Mutex::new(State { roster, news, reminder: None, trips: 0 })))
    }

    pub(crate) fn lock(&self) -> Locked<'_> {
        Locked(self.0.lock())
    }
}

/// Rings the bell as it unlocks, if the roster has news.
pub(crate) struct Locked<'a>(MutexGuard<'a, State>);

impl Locked<'_> {
    /// The next news or, if `remind` is set, the next reminder.
    pub(crate) fn listen(&mut self, remind: bool) -> Ring {
        let State { news, reminder, .. } = &mut *self.0;
        let bell = if remind { reminder.get_or_insert_with(|| news.child_token()) } else { news };
        // Polling a token takes its lock, so each session has a token of its own.
        Box::pin(bell.child_token().cancelled_owned())
    }

    /// The bell of those who are to be reminded, to cancel.
    pub(crate) fn take_reminder(&mut self) -> Option<CancellationToken> {
        self.0.reminder.take()
    }

    /// How often a closed breaker has opened.
    pub(crate) fn trips(&self) -> u64 {
        self.0.trips
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let Some(verdicts) = self.take_news() else { return };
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
