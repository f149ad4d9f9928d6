//! A proof that a session, and so its ephemeral nodes, cannot have expired.
//!
//! The client's own state is no such proof. It still says "connected" when only outbound traffic is
//! lost or the process has been paused, and it says "expired" long after ZooKeeper has.

pub(crate) mod ledger;

use std::convert::Infallible;
use std::mem;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use zklb_net::Backoff;
use zklb_net::sys::uptime;

use self::ledger::{Ledger, Moment};
use crate::client::Client;
use crate::client::error::Error;
use crate::client::types::Operation;

/// How soon after its machine wakes a holder hears that its lease has ended.
const WAKE_CHECK: Duration = Duration::from_millis(100);

/// An unbroken stretch of time in which one session is known to be alive.
#[derive(Clone, Debug)]
pub struct Lease {
    ledger: watch::Receiver<Ledger>,
    epoch: u64,
    /// Its holder's handle is closed, which on a shared session does not end the session.
    closed: CancellationToken,
}

impl Lease {
    pub(crate) async fn wait(
        mut ledger: watch::Receiver<Ledger>,
        session: i64,
        closed: CancellationToken,
    ) -> Option<Self> {
        let decided =
            |ledger: &Ledger| ledger.session != session || !ledger.time_left(uptime()).is_zero();
        let epoch = ledger.wait_for(decided).await.ok().filter(|now| now.session == session)?.epoch;
        Some(Self { ledger, epoch, closed })
    }

    /// Whether it still holds. This reads the clock, so it is right even just after a pause. Once
    /// false, it stays false.
    pub fn is_valid(&self) -> bool {
        !self.read(Ledger::time_left).is_zero()
    }

    /// How long it is, at least, until ZooKeeper can expire the session. When the lease runs out, a
    /// tenth of the session timeout is left.
    pub fn until_expiry(&self) -> Duration {
        self.read(Ledger::until_expiry)
    }

    /// Waits until it no longer holds.
    pub async fn ended(&self) {
        let mut changes = self.ledger.clone();
        while self.is_valid() {
            let change = self.closed.run_until_cancelled(changes.changed());
            let _ = timeout(self.read(Ledger::time_left), change).await;
        }
    }

    /// The clock is read under the ledger's lock, so no renewal can undo a lapse that was seen.
    fn read(&self, remaining: fn(&Ledger, Moment) -> Duration) -> Duration {
        let ledger = self.ledger.borrow();
        let current = ledger.epoch == self.epoch
            && self.ledger.has_changed().is_ok()
            && !self.closed.is_cancelled();
        if current { remaining(&ledger, uptime()) } else { Duration::ZERO }
    }
}

/// Has the quorum commit a transaction that changes nothing. Reads that follow it see every earlier
/// write of the session, also one that was sent on a connection since lost.
pub async fn barrier(client: &Client) -> Result<(), Error> {
    match client.multi(&[Operation::Check("/")]).await.map_err(Error::from) {
        // A refusal is committed too, after the session has been checked.
        Ok(()) | Err(Error::NoAuth) => Ok(()),
        Err(error) => Err(error),
    }
}

pub(crate) async fn renew(client: &Client, ledger: &watch::Sender<Ledger>) -> Infallible {
    let pause = ledger.borrow().renewal_pause();
    let mut backoff = Backoff::default();
    loop {
        let sent = uptime();
        if barrier(client).await.is_ok() {
            ledger.send_modify(|ledger| ledger.committed(sent, uptime()));
            backoff.reset();
            sleep(pause).await;
        } else {
            sleep(backoff.next_pause().min(pause)).await;
        }
    }
}

/// Timers stand still while the machine is suspended, and the lease does not. This wakes those who wait for its end.
pub(crate) async fn notice_suspensions(ledger: &watch::Sender<Ledger>) -> Infallible {
    let mut was_valid = false;
    loop {
        sleep(WAKE_CHECK).await;
        ledger.send_if_modified(|ledger| {
            let is_valid = !ledger.time_left(uptime()).is_zero();
            mem::replace(&mut was_valid, is_valid) && !is_valid
        });
    }
}
