//! Campaigning in an election, and leading.

use std::time::Duration;

use zklb_lock::{Error, Guard, LeaderLatch, Locks};

use crate::observer::Observer;

/// An election in which this process can be a candidate. Candidates lead in order of arrival.
#[derive(Clone, Debug)]
pub struct Election {
    latch: LeaderLatch,
    observer: Observer,
}

impl Election {
    /// The election at `path`, with the session and the naming of `locks`.
    pub fn new(locks: &Locks, path: &str) -> Result<Self, Error> {
        let observer = Observer::with_session(locks.session().clone(), path)?;
        Ok(Self { latch: locks.leader_latch(path)?, observer })
    }

    /// Becomes a candidate with `value`, of up to 64 KiB, and waits to lead. Dropping the future withdraws the
    /// candidacy.
    ///
    /// It fails if ZooKeeper is not reachable within a session timeout. After that it waits through any outage, and
    /// becomes a candidate again if its session expires.
    pub async fn campaign(&self, value: impl AsRef<[u8]>) -> Result<Leadership, Error> {
        self.latch.acquire(value.as_ref()).await.map(Leadership)
    }

    /// Like [`Self::campaign`], but withdraws after waiting `timeout` for other candidates.
    pub async fn campaign_timeout(
        &self,
        value: impl AsRef<[u8]>,
        timeout: Duration,
    ) -> Result<Option<Leadership>, Error> {
        Ok(self.latch.acquire_timeout(value.as_ref(), timeout).await?.map(Leadership))
    }

    /// An observer of this election, on the same session.
    pub fn observer(&self) -> Observer {
        self.observer.clone()
    }
}

/// One term of leadership. Dropping it resigns, in the background.
///
/// It can be lost while it exists, and is then lost for good: drop it, and campaign again.
#[derive(Debug)]
#[must_use = "dropping the leadership resigns it"]
pub struct Leadership(Guard);

impl Leadership {
    /// Greater than the term of every earlier leader. Use it as a fencing token.
    pub fn term(&self) -> u64 {
        self.0.token()
    }

    /// Whether this process still leads. See [`Guard::is_held`].
    pub fn is_leader(&self) -> bool {
        self.0.is_held()
    }

    /// Waits until this process no longer leads.
    pub async fn lost(&self) {
        self.0.lost().await;
    }

    /// Hands over to the next candidate, and waits for ZooKeeper to confirm.
    pub async fn resign(self) -> Result<(), Error> {
        self.0.release().await
    }

    /// The underlying lock, for [`Guard::write`] and [`Guard::margin`].
    pub fn guard(&self) -> &Guard {
        &self.0
    }
}
