//! What a directory shares with the tasks behind it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::records::snapshot::Snapshot;

#[derive(Default)]
pub(crate) struct DirectoryState {
    pub(crate) snapshot: watch::Sender<Arc<Snapshot>>,
    /// The records of the latest read. Unless the fleet is sampled, this is the same as the snapshot.
    pub(crate) sample: watch::Sender<Arc<Snapshot>>,
    /// The servers of sessions in the cache file, once that has been read.
    pub(crate) guess: OnceLock<Arc<Snapshot>>,
    /// How long the latest read took.
    pub(crate) read_took: Mutex<Duration>,
    /// Asks for a read of every record.
    pub(crate) reread: Notify,
    /// Fires when the list of servers may have changed, but not when only their counts have.
    pub(crate) listed: watch::Sender<()>,
    /// When a pick first asked for the read of the counts that is now outstanding, if there is one.
    pub(crate) wanted: watch::Sender<Option<Instant>>,
    pub(crate) freshness: Mutex<Freshness>,
}

/// Whether the list of servers is known to be right.
#[derive(Clone, Copy, Default)]
pub(crate) enum Freshness {
    #[default]
    Unread,
    Watched,
    LapsedAt(Instant),
}

impl Freshness {
    /// For how long a join or a leave could have gone unseen, unless the list has never been read.
    pub(crate) fn age(self) -> Option<Duration> {
        match self {
            Self::Unread => None,
            Self::Watched => Some(Duration::ZERO),
            Self::LapsedAt(at) => Some(at.elapsed()),
        }
    }

    pub(crate) fn lapse(&mut self) {
        if let Self::Watched = self {
            *self = Self::LapsedAt(Instant::now());
        }
    }
}
