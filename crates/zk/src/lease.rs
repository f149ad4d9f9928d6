//! A lease: proof that a session, and so its ephemeral znodes, cannot have expired yet.
//!
//! The state of the connection is no such proof. It still says "connected" when only outbound traffic is lost or the
//! process has been paused. So a leased session commits an empty transaction eight times per session timeout, and the
//! module `state` works out from those how long the session is sure to live.

pub(crate) mod state;

use std::convert::Infallible;
use std::mem;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use zklb_net::Backoff;
use zklb_net::sys::uptime;

use self::state::{LeaseState, Moment};
use crate::client::Client;
use crate::client::error::Error;
use crate::client::types::Operation;

/// How often a holder checks whether its lease ended while the machine was suspended.
const WAKE_CHECK: Duration = Duration::from_millis(100);

/// An unbroken stretch of time in which one session is known to be alive.
#[derive(Clone, Debug)]
pub struct Lease {
    state: watch::Receiver<LeaseState>,
    epoch: u64,
    /// Cancelled when the holder's handle is closed. That ends the lease even if a shared session goes on.
    closed: CancellationToken,
}

impl Lease {
    pub(crate) async fn wait(
        mut state: watch::Receiver<LeaseState>,
        session: i64,
        closed: CancellationToken,
    ) -> Option<Self> {
        let decided =
            |state: &LeaseState| state.session != session || !state.time_left(uptime()).is_zero();
        let epoch = state.wait_for(decided).await.ok().filter(|now| now.session == session)?.epoch;
        Some(Self { state, epoch, closed })
    }

    /// Whether the lease still holds. This reads the clock, so it is right even just after a pause. Once false, it
    /// stays false.
    pub fn is_valid(&self) -> bool {
        !self.read(LeaseState::time_left).is_zero()
    }

    /// How long it is, at least, until ZooKeeper can expire the session. When the lease runs out, a
    /// tenth of the session timeout is left.
    pub fn until_expiry(&self) -> Duration {
        self.read(LeaseState::until_expiry)
    }

    /// Waits until the lease no longer holds.
    pub async fn ended(&self) {
        let mut changes = self.state.clone();
        while self.is_valid() {
            let change = self.closed.run_until_cancelled(changes.changed());
            let _ = timeout(self.read(LeaseState::time_left), change).await;
        }
    }

    /// Reads the clock while the state is locked, so that no renewal can undo a lapse that a caller has seen.
    fn read(&self, remaining: fn(&LeaseState, Moment) -> Duration) -> Duration {
        let state = self.state.borrow();
        let current = state.epoch == self.epoch
            && self.state.has_changed().is_ok()
            && !self.closed.is_cancelled();
        if current { remaining(&state, uptime()) } else { Duration::ZERO }
    }
}

/// Has the quorum commit a transaction that changes nothing. Reads that follow it see every earlier
/// write of the session, also one that was sent on a connection since lost.
pub async fn barrier(client: &Client) -> Result<(), Error> {
    match client.multi(&[Operation::Check("/")]).await.map_err(Error::from) {
        // A refused transaction is committed too, after the session has been checked, so it serves as well.
        Ok(()) | Err(Error::NoAuth) => Ok(()),
        Err(error) => Err(error),
    }
}

pub(crate) async fn renew(client: &Client, state: &watch::Sender<LeaseState>) -> Infallible {
    let pause = state.borrow().renewal_pause();
    let mut backoff = Backoff::default();
    loop {
        let sent = uptime();
        if barrier(client).await.is_ok() {
            state.send_modify(|state| state.committed(sent, uptime()));
            backoff.reset();
            sleep(pause).await;
        } else {
            sleep(backoff.next_pause().min(pause)).await;
        }
    }
}

/// Wakes those who wait for the lease's end after the machine has been suspended. Their timers stand still during a
/// suspension, while the lease goes on running out.
pub(crate) async fn notice_suspensions(state: &watch::Sender<LeaseState>) -> Infallible {
    let mut was_valid = false;
    loop {
        sleep(WAKE_CHECK).await;
        state.send_if_modified(|state| {
            let is_valid = !state.time_left(uptime()).is_zero();
            mem::replace(&mut was_valid, is_valid) && !is_valid
        });
    }
}
