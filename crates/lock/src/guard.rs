//! A held lock.

use std::convert::Infallible;
use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use zklb_zk::{
    Client, CreateMode, Error as ZkError, Lease, MultiError, NodePath, Operation, ZooKeeper,
    watch_children,
};

use crate::error::Error;
use crate::layout::path::resolve;
use crate::layout::position::conflict;
use crate::ticket::Ticket;
use crate::wait::change_of;

/// A holder starts to watch its own node only after this long, so that a brief hold costs no extra request.
const WATCH_AFTER: Duration = Duration::from_millis(20);
/// A holder lists a busy queue for conflicts no more often than this.
const CONFLICT_CHECK_GAP: Duration = Duration::from_millis(100);
/// The largest write in bytes. A request over about 1 MB drops the connection, and fails other calls with it.
const MAX_WRITE: usize = 1_000_000;

/// A lock or a permit that was granted. Dropping it releases it, in the background.
///
/// A guard can be lost while it exists, and is then lost for good. It must still be dropped, because
/// its node may otherwise keep others waiting.
#[derive(Debug)]
#[must_use = "the lock is released when the guard is dropped"]
pub struct Guard {
    zk: ZooKeeper,
    lease: Lease,
    deleted: CancellationToken,
    _watch: AbortOnDropHandle<()>,
    ticket: Ticket,
}

impl Guard {
    /// Makes a guard for a ticket at the front of its queue, unless the ticket's session has ended meanwhile.
    pub(crate) async fn claim(zk: &ZooKeeper, ticket: Ticket) -> Option<Self> {
        let lease = zk.lease(ticket.node.session).await?;
        let deleted = CancellationToken::new();
        let watch = tokio::spawn(watch_own_node(zk.clone(), ticket.path(), deleted.clone()));
        Some(Self { zk: zk.clone(), lease, deleted, _watch: AbortOnDropHandle::new(watch), ticket })
    }

    /// The fencing token: greater than that of any earlier holder whom this one excludes.
    ///
    /// Send it with every request to the protected resource, and have the resource refuse a token
    /// lower than one that it has seen. Tokens go back only if ZooKeeper's data is wiped, or
    /// restored from a copy.
    pub fn token(&self) -> u64 {
        self.ticket.node.token
    }

    /// Whether the lock is still held. This is never true once ZooKeeper can admit a successor, unless somebody has
    /// just deleted the holder's node by hand. It reads a clock, and sends nothing.
    pub fn is_held(&self) -> bool {
        self.lease.is_valid() && !self.deleted.is_cancelled()
    }

    /// Waits until the lock is no longer held.
    pub async fn lost(&self) {
        self.deleted.run_until_cancelled(self.lease.ended()).await;
    }

    /// Waits until a contender of another library or recipe comes that does not wait for ours, and so holds the path
    /// too. Returns its [`Error::OtherNaming`]. Nothing can keep such a contender out, but the holder can stop.
    ///
    /// While this is awaited, each change of the queue wakes the holder. For a semaphore's permit it never ends.
    pub async fn conflict(&self) -> Error {
        let folder = self.ticket.folder();
        let watch = |client: Client| async move {
            loop {
                let (names, watcher) = watch_children(&client, folder).await?;
                if let Some(error) = conflict(folder.as_str(), &names, &self.ticket.node.name) {
                    return Ok(error);
                }
                tokio::join!(watcher.changed(), sleep(CONFLICT_CHECK_GAP));
            }
        };
        match self.zk.retry(watch).await {
            Ok(error) => error,
            // The session is closed, which `lost` reports, or we may no longer list the queue.
            Err(_) => pending().await,
        }
    }

    /// How long it is, at least, until a successor can start. When a lease runs out, this is a tenth
    /// of the session timeout: the time that there is to stop.
    pub fn margin(&self) -> Duration {
        if self.deleted.is_cancelled() { Duration::ZERO } else { self.lease.until_expiry() }
    }

    /// Sets the data of the znode at `path`, or creates it, in one transaction with a check that the
    /// lock is held. Its parent must exist. No pause of this process can defeat the check.
    pub async fn write(&self, path: &str, data: &[u8]) -> Result<(), Error> {
        let path = &resolve(&self.zk, path)?;
        let own = &self.ticket.path();
        if data.len() + path.as_str().len() + own.len() > MAX_WRITE {
            return Err(Error::Invalid("ZooKeeper takes at most 1,000,000 bytes in one write"));
        }
        let in_doubt = &AtomicBool::new(false);
        let attempt = |client| async move {
            if !self.is_held() {
                return Ok(false);
            }
            let doubted_before = in_doubt.swap(true, Ordering::Relaxed);
            let outcome = fenced_write(&client, own, path, data).await;
            in_doubt.store(
                doubted_before || outcome.as_ref().is_err_and(ZkError::is_transient),
                Ordering::Relaxed,
            );
            outcome
        };
        let give_up = async {
            self.lost().await;
            // A write is unanswered. Its reply may be on its way, and would spare the caller `Error::Unconfirmed`.
            if in_doubt.load(Ordering::Relaxed) {
                sleep(self.zk.session_timeout() / 6).await;
            }
        };
        let written = tokio::select! {
            biased;
            () = give_up => false,
            written = self.zk.retry(attempt) => written.map_err(|e| Error::from_zookeeper(&self.zk, e, path))?,
        };
        match (written, in_doubt.load(Ordering::Relaxed)) {
            (true, _) => Ok(()),
            (false, true) => Err(Error::Unconfirmed),
            (false, false) => Err(Error::Lost),
        }
    }

    /// Releases the lock, and waits up to a session timeout for ZooKeeper to confirm. The release goes on if this fails
    /// or is cancelled.
    pub async fn release(self) -> Result<(), Error> {
        let Self { zk, ticket, _watch: watch, .. } = self;
        drop(watch);
        let Some(removal) = ticket.remove() else { return Ok(()) };
        let removed =
            timeout(zk.session_timeout(), removal).await.map_err(|_| Error::unreachable(&zk))?;
        removed.unwrap_or(Err(Error::Closed))
    }
}

/// Writes `path` in one transaction with a check that our node `own` exists. Returns false if that node is gone.
async fn fenced_write(
    client: &Client,
    own: &str,
    path: &NodePath,
    data: &[u8],
) -> Result<bool, ZkError> {
    let mut exists = true;
    loop {
        let write = match exists {
            true => Operation::SetData(path.as_str(), data),
            false => Operation::Create(path.as_str(), data, CreateMode::Persistent),
        };
        exists = match client.multi(&[Operation::Check(own), write]).await {
            Ok(()) => return Ok(true),
            Err(MultiError { index: Some(0), cause: ZkError::NoNode }) => return Ok(false),
            Err(MultiError { index: Some(_), cause: ZkError::NoNode }) if exists => false,
            Err(MultiError { index: Some(_), cause: ZkError::NodeExists }) => true,
            Err(error) => return Err(error.into()),
        };
    }
}

/// Cancels `deleted` when our node is gone, since an operator may break a lock by deleting its node.
async fn watch_own_node(zk: ZooKeeper, path: String, deleted: CancellationToken) {
    let path = path.as_str();
    sleep(WATCH_AFTER).await;
    let follow = |client: Client| async move {
        loop {
            change_of(&client, path).await?;
        }
    };
    if zk.retry::<Infallible, _>(follow).await == Err(ZkError::NoNode) {
        deleted.cancel();
    }
}
