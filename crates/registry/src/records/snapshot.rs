//! The directory at one moment.

use std::cmp::Reverse;

use tokio::time::Instant;
use zklb_net::Address;

use crate::records::loopback::Loopback;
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

impl Entry {
    /// What tells its server from every other: the address, and for a loopback address its host.
    fn identity(&self) -> (&Address, Option<&Loopback>) {
        (&self.record.address, self.record.loopback.as_ref())
    }
}

/// The servers of a service, one per address. The same loopback address on two hosts is two servers.
#[derive(Debug, Default)]
pub struct Snapshot {
    entries: Vec<Entry>,
    pub(crate) read_at: Option<Instant>,
    is_cached: bool,
}

impl Snapshot {
    /// Keeps only the newest record of each server. A server that restarts has two until its old session expires.
    pub(crate) fn new(mut entries: Vec<Entry>, read_at: Instant) -> Self {
        entries.sort_by(|a, b| {
            (a.identity(), Reverse(a.created)).cmp(&(b.identity(), Reverse(b.created)))
        });
        entries.dedup_by(|a, b| a.identity() == b.identity());
        Self { entries, read_at: Some(read_at), is_cached: false }
    }

    /// A snapshot that a cache file has supplied.
    pub(crate) fn cached(entries: Vec<Entry>) -> Self {
        Self { is_cached: true, ..Self::new(entries, Instant::now()) }
    }

    /// Whether it comes from a cache file, and not from ZooKeeper.
    pub fn is_cached(&self) -> bool {
        self.is_cached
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
