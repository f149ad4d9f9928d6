//! A client's side: the list of servers is watched, and their counters are read on demand.
//!
//! Counters are not watched, because every write would then wake every client: 300 such watchers
//! cut ZooKeeper's write rate thirty-fold.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use zklb_zk::ZooKeeper;

use crate::reader::Reader;
use crate::service::Service;
use crate::snapshot::Snapshot;

/// Servers write no more often than this, so picks within it share one read.
const FRESH_FOR: Duration = Duration::from_millis(50);
/// How long picks wait for a read, counted from the first of them.
const READ_WAIT: Duration = Duration::from_millis(20);

/// What a directory and its reader share.
#[derive(Default)]
pub(crate) struct Channels {
    pub(crate) snapshot: watch::Sender<Arc<Snapshot>>,
    /// Fires when the list may have changed, but not for counters alone.
    pub(crate) listed: watch::Sender<()>,
    /// Since when a read of the counters has been wanted and not delivered.
    pub(crate) wanted: watch::Sender<Option<Instant>>,
}

/// The servers of one service. While ZooKeeper is away, it keeps the last that it knew.
pub struct Directory {
    zk: ZooKeeper,
    channels: Arc<Channels>,
    reader: AbortOnDropHandle<()>,
}

impl Directory {
    /// Starts following `service` in the background. Needs a tokio runtime.
    pub fn open(service: &Service) -> Self {
        let (zk, folder) = service.open();
        let channels = Arc::<Channels>::default();
        let reader = Reader::new(folder, service.max_record, channels.clone());
        Self { reader: AbortOnDropHandle::new(tokio::spawn(reader.run(zk.clone()))), zk, channels }
    }

    /// The latest snapshot, however old its counters are.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.channels.snapshot.borrow().clone()
    }

    /// A receiver that is told whenever the list of servers has been read anew.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.channels.listed.subscribe()
    }

    /// A snapshot with recent counters or, if they do not come within 20 ms, the latest there is.
    pub async fn refresh(&self) -> Arc<Snapshot> {
        let mut snapshots = self.channels.snapshot.subscribe();
        let read_at = snapshots.borrow_and_update().read_at;
        if read_at.is_none_or(|at| at.elapsed() >= FRESH_FOR) {
            let mut since = Instant::now();
            self.channels.wanted.send_if_modified(|wanted| {
                let first = wanted.is_none();
                since = *wanted.get_or_insert(since);
                first
            });
            // One overdue read must not delay every pick after it.
            if since.elapsed() < READ_WAIT && self.zk.current().is_some() {
                let _ = timeout_at(since + READ_WAIT, snapshots.changed()).await;
            }
        }
        self.snapshot()
    }

    /// Stops following, and ends the ZooKeeper session.
    pub async fn close(&self) {
        self.reader.abort();
        self.zk.close().await;
    }
}
