//! A client's view of a service. The list of servers is watched, and their counts are read on demand.
//!
//! All records are read in one request when the list changes, or when there is a pick to make. Picks that are close in
//! time share a read, and a client that makes none reads nothing. A pick waits briefly for a read only if it is the
//! first for a while and ZooKeeper is near. Of more than 128 servers, each read takes only a sample.
//!
//! Counts are not watched, because every write would then wake every client: 300 such watchers cut ZooKeeper's write
//! rate thirty-fold.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use zklb_net::sys;

use crate::discovery::cache::Cache;
use crate::discovery::reader::Reader;
use crate::discovery::state::DirectoryState;
use crate::records::folder::Folder;
use crate::records::snapshot::Snapshot;
use crate::registry::Registry;

/// Picks within this time share one read, since servers write no more often than that.
const FRESH_FOR: Duration = Duration::from_millis(50);
/// How long picks wait for a read, counted from the first of them.
const READ_WAIT: Duration = Duration::from_millis(20);

/// The servers of one service. While ZooKeeper is away, it keeps the last that it knew.
pub struct Directory {
    registry: Registry,
    state: Arc<DirectoryState>,
    _reader: AbortOnDropHandle<()>,
    cache: Mutex<Option<(CancellationToken, AbortOnDropHandle<()>)>>,
}

impl Directory {
    /// Starts following the service in the background, until this is dropped or `registry` is
    /// closed. Needs a tokio runtime.
    pub fn open(registry: &Registry) -> Self {
        let state = Arc::<DirectoryState>::default();
        let reader = Reader { folder: Folder::new(registry), state: state.clone() };
        let _reader = AbortOnDropHandle::new(sys::spawn(reader.run()));
        Self { registry: registry.clone(), state, _reader, cache: Mutex::default() }
    }

    /// Like [`Self::open`], and keeps the list in the file at `path`. If ZooKeeper does not answer
    /// within a second, the file stands in for it. Trouble with the file is only ever a warning.
    pub fn cached(registry: &Registry, path: PathBuf) -> Self {
        let directory = Self::open(registry);
        let closing = CancellationToken::new();
        let keeper = Cache::new(path, registry).keep(directory.state.clone(), closing.clone());
        *directory.cache.lock() = Some((closing, AbortOnDropHandle::new(sys::spawn(keeper))));
        directory
    }

    /// Brings any cache file up to date for the last time, waiting 2 s at most.
    pub async fn flush(&self) {
        let Some((closing, keeper)) = self.cache.lock().take() else { return };
        closing.cancel();
        let _ = timeout(Duration::from_secs(2), keeper).await;
    }

    /// The latest snapshot, however old its counts are.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.state.snapshot.borrow().clone()
    }

    /// The servers of sessions that the cache file has, while the [snapshot](Self::snapshot) is not yet known. A client
    /// may ask them for a session if it says that this is a guess.
    pub fn guess(&self) -> Option<Arc<Snapshot>> {
        self.state.guess.get().filter(|_| !self.state.snapshot.borrow().is_known()).cloned()
    }

    /// The records that were read last. Unless the fleet is too large to be read whole, this is the snapshot.
    pub fn sample(&self) -> Arc<Snapshot> {
        self.state.sample.borrow().clone()
    }

    /// Makes the background task read every record again, however many there are.
    pub fn reread(&self) {
        self.state.reread.notify_one();
    }

    /// For how long a join or a leave could have gone unseen: zero while ZooKeeper is there to tell
    /// of it, and `None` before the first read.
    pub fn age(&self) -> Option<Duration> {
        self.state.freshness.lock().age()
    }

    /// A receiver that is told whenever the list of servers has been read anew.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.state.listed.subscribe()
    }

    /// Returns a snapshot with recent counts or, if they do not come within 20 ms, the latest there is. The recent
    /// counts of a large fleet are in the [sample](Self::sample).
    pub async fn refresh(&self) -> Arc<Snapshot> {
        let mut samples = self.state.sample.subscribe();
        let read_at = samples.borrow_and_update().read_at;
        if let Some(deadline) = self.want(read_at) {
            let _ = timeout_at(deadline, samples.changed()).await;
        }
        self.snapshot()
    }

    /// Asks for counts as [`Self::refresh`] does, without waiting for them.
    pub fn ask_for_counts(&self) {
        let read_at = self.state.sample.borrow().read_at;
        self.want(read_at);
    }

    /// Asks for counts as [`Self::refresh`] does, and returns whether a pick can go ahead without waiting for them.
    /// That is so while picks keep coming.
    pub fn is_recent(&self) -> bool {
        let read_at = self.state.sample.borrow().read_at;
        self.want(read_at).is_none()
            || read_at.is_some_and(|at| at.elapsed() < FRESH_FOR + READ_WAIT)
    }

    /// Asks for a read if one is due. Returns the deadline for waiting for it, or `None` if there is no point in
    /// waiting.
    fn want(&self, read_at: Option<Instant>) -> Option<Instant> {
        let now = Instant::now();
        if read_at.is_some_and(|at| now < at + FRESH_FOR) {
            return None;
        }
        let mut since = now;
        self.state.wanted.send_if_modified(|wanted| {
            let first = wanted.is_none();
            since = *wanted.get_or_insert(now);
            first
        });
        // No pick waits for a read that is already overdue, nor for a ZooKeeper that was too slow the last time.
        let can_come = self.registry.is_connected() && *self.state.read_took.lock() < READ_WAIT;
        Some(since + READ_WAIT).filter(|deadline| now < *deadline && can_come)
    }
}
