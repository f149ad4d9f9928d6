//! The roster that a client's sessions share, kept in step with the directory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::time::timeout;
use zklb_balance::{Count, Listing, Roster};
use zklb_registry::{
    Address, Directory, Document, Entry, Live, Protocol, Record, Registry, Settings, Snapshot,
    State, Store,
};

use crate::client::Servers;
use crate::error::ConnectError;

/// The first settings and the first list come together, but in either order.
const SETTINGS_WAIT: Duration = Duration::from_millis(20);

pub(crate) type SharedRoster = Arc<Mutex<Roster<Address>>>;

struct Source {
    registry: Registry,
    directory: Directory,
    settings: Live<Arc<Document>>,
    /// The snapshot that the roster last took in.
    listed: Mutex<Arc<Snapshot>>,
}

pub(crate) struct View {
    pub(crate) roster: SharedRoster,
    source: Option<Source>,
}

impl View {
    pub(crate) fn new(servers: Servers) -> Self {
        let mut roster = Roster::default();
        let source = match servers {
            Servers::Registered(service) => {
                let registry = Registry::open(service);
                let settings = Store::new(&registry).follow();
                let directory = Directory::open(&registry);
                Some(Source { registry, directory, settings, listed: Mutex::default() })
            }
            Servers::Fixed(addresses) => {
                roster.list(addresses.into_iter().map(Listing::new), Instant::now());
                None
            }
        };
        Self { roster: Arc::new(Mutex::new(roster)), source }
    }

    /// The name to put in hellos. A fixed list is taken on trust.
    pub(crate) fn service(&self) -> &str {
        self.source.as_ref().map_or("", |source| source.registry.service().name())
    }

    /// Whether there can never be a second server.
    pub(crate) fn is_tied(&self) -> bool {
        self.source.is_none() && self.roster.lock().sessions().count() == 1
    }

    /// A live setting, if it is set.
    pub(crate) fn setting<T>(&self, which: impl FnOnce(&Settings) -> Option<T>) -> Option<T> {
        which(self.source.as_ref()?.settings.get().for_service())
    }

    /// The roster, brought up to the directory's latest snapshot.
    pub(crate) fn current(&self) -> MutexGuard<'_, Roster<Address>> {
        let (mut roster, now) = (self.roster.lock(), Instant::now());
        if let Some(Source { directory, listed, .. }) = &self.source {
            let (snapshot, mut listed) = (directory.snapshot(), listed.lock());
            if !Arc::ptr_eq(&snapshot, &listed) {
                roster.list(snapshot.entries().iter().filter_map(listing), now);
                *listed = snapshot;
            }
        }
        roster.expire(now);
        roster
    }

    /// Asks for recent counters, and waits for them only briefly.
    pub(crate) async fn refresh(&self) {
        if let Some(source) = &self.source {
            let _ = timeout(SETTINGS_WAIT, source.settings.settled()).await;
            source.directory.refresh().await;
        }
    }

    /// Fires when the list of servers is read anew. A fixed list never is.
    pub(crate) fn changes(&self) -> Option<watch::Receiver<()>> {
        self.source.as_ref().map(|source| source.directory.changes())
    }

    /// The error for as long as the list of servers has never been read.
    pub(crate) fn unknown(&self) -> Option<ConnectError> {
        let Source { registry, directory, .. } = self.source.as_ref()?;
        let error =
            || ConnectError::NoDirectory { ensemble: registry.service().ensemble().to_string() };
        (!directory.snapshot().is_known()).then(error)
    }

    /// The error for a pick that found nobody to ask.
    pub(crate) fn why_empty(&self) -> ConnectError {
        let Some(Source { registry, directory, .. }) = &self.source else {
            return ConnectError::NoServers { detail: " were given".into() };
        };
        let snapshot = directory.snapshot();
        let (name, ensemble) = (registry.service().name(), registry.service().ensemble());
        let foreign = snapshot.entries().iter().filter(|entry| listing(entry).is_none()).count();
        let detail = match foreign {
            0 => format!(" of {name:?} are up in ZooKeeper at {ensemble}"),
            _ => format!(" of {name:?} take framed sessions; {foreign} speak another protocol"),
        };
        ConnectError::NoServers { detail }
    }

    /// Whether ZooKeeper is connected, and the age of the directory. A fixed list has neither.
    pub(crate) fn freshness(&self) -> Option<(bool, Option<Duration>)> {
        self.source.as_ref().map(|source| (source.registry.is_connected(), source.directory.age()))
    }

    pub(crate) fn sessions_by_server(&self) -> Vec<(Address, u32)> {
        self.current().sessions().map(|(server, held)| (server.clone(), held)).collect()
    }

    pub(crate) async fn close(&self) {
        if let Some(source) = &self.source {
            source.registry.close().await;
        }
    }
}

fn listing(Entry { created, record, .. }: &Entry) -> Option<Listing<Address>> {
    let Record { connections, weight, ramp, revision, .. } = *record;
    (record.protocol == Protocol::Framed).then(|| Listing {
        server: record.address.clone(),
        incarnation: *created,
        count: Some(Count { connections, weight, ramp, revision }),
        cap: record.max_connections,
        draining: record.state != State::Up,
    })
}
