//! The directory at one moment.

use std::cmp::Reverse;

use tokio::time::Instant;

use crate::records::record::Record;

/// A record and its znode.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The znode's name.
    pub id: String,
    /// The ZooKeeper transaction that created the znode. A newer znode has a larger one.
    pub created: u64,
    /// What the server says of itself.
    pub record: Record,
}

/// The servers of a service, one per address.
#[derive(Debug, Default)]
pub struct Snapshot {
    entries: Vec<Entry>,
    pub(crate) read_at: Option<Instant>,
}

impl Snapshot {
    /// A server that restarts has two records until its old session expires. The newer one counts.
    pub(crate) fn new(mut entries: Vec<Entry>, read_at: Instant) -> Self {
        entries.sort_by_key(|entry| (entry.record.address.clone(), Reverse(entry.created)));
        entries.dedup_by(|a, b| a.record.address == b.record.address);
        Self { entries, read_at: Some(read_at) }
    }

    /// The servers, in order of address.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Whether ZooKeeper has answered yet, or a cache file has stood in for it. Until then the list is empty.
    pub fn is_known(&self) -> bool {
        self.read_at.is_some()
    }
}
