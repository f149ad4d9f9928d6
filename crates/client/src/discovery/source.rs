//! Where the list of servers and the live settings come from.

use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use zklb_registry::{
    Directory, Document, ListenerMembership, ListenerPorts, Live, Registry, Service, Store,
};

use crate::error::ConnectError;

/// How long a first pick waits for the live settings. They are read together with the list, but may arrive just
/// after it.
const SETTINGS_WAIT: Duration = Duration::from_millis(20);

pub(crate) enum Source {
    /// A list that the application gave, and that never changes.
    Fixed,
    ZooKeeper(Box<Registered>),
}

pub(crate) struct Registered {
    pub(super) registry: Registry,
    pub(super) directory: Directory,
    pub(super) settings: Live<Arc<Document>>,
    /// Only a client of plain servers joins the listeners, since its picks depend on how many others there are.
    pub(super) listeners: Option<ListenerMembership>,
    /// Cancelled once the client opens no more connections, and so is no longer one of the service's listeners.
    retired: CancellationToken,
}

/// Notifications of change. Those of a fixed list never come.
pub(crate) struct Changes<T>(Option<watch::Receiver<T>>);

impl<T> Changes<T> {
    pub(crate) async fn next(&mut self) {
        if let Some(changes) = &mut self.0
            && changes.changed().await.is_ok()
        {
            return;
        }
        pending().await
    }
}

impl Source {
    /// A client of plain servers has `ports`, and joins the listeners.
    pub(super) fn open(
        service: Service,
        cache_file: Option<PathBuf>,
        ports: Option<ListenerPorts>,
    ) -> Self {
        let registry = Registry::open(service);
        let settings = Store::new(&registry).follow();
        let directory = match cache_file {
            Some(path) => Directory::cached(&registry, path),
            None => Directory::open(&registry),
        };
        let retired = CancellationToken::new();
        let listeners =
            ports.map(|ports| ListenerMembership::join(&registry, ports, retired.clone()));
        Self::ZooKeeper(Registered { registry, directory, settings, listeners, retired }.into())
    }

    /// Cancelling this removes the client's own znodes, while it goes on reading the list.
    pub(crate) fn retired(&self) -> CancellationToken {
        self.registered().map(|it| it.retired.clone()).unwrap_or_default()
    }

    pub(crate) fn is_fixed(&self) -> bool {
        matches!(self, Self::Fixed)
    }

    pub(super) fn registered(&self) -> Option<&Registered> {
        if let Self::ZooKeeper(registered) = self { Some(registered) } else { None }
    }

    /// Asks for recent counts, and waits for them only briefly.
    pub(crate) async fn refresh(&self) {
        if let Some(Registered { registry, directory, settings, .. }) = self.registered()
            && !self.is_recent()
        {
            if registry.is_connected() {
                let _ = timeout(SETTINGS_WAIT, settings.settled()).await;
            }
            directory.refresh().await;
        }
    }

    /// Asks for recent counts in the background.
    pub(crate) fn ask_for_counts(&self) {
        self.registered().inspect(|it| it.directory.ask_for_counts());
    }

    /// Asks for recent counts in the background, and returns whether a pick can go ahead without waiting for them.
    pub(crate) fn is_recent(&self) -> bool {
        self.registered().is_none_or(|it| it.directory.is_recent()) && self.has_settings()
    }

    /// Whether the live settings have been read, or cannot be for now.
    pub(crate) fn has_settings(&self) -> bool {
        self.registered().is_none_or(|it| it.settings.is_settled() || !it.registry.is_connected())
    }

    /// Waits for the first list and, unless that is from the cache file, for the first settings.
    pub(crate) async fn informed(&self) {
        self.listed().await;
        if let Some(it) = self.registered().filter(|it| it.registry.is_connected()) {
            it.settings.settled().await;
        }
    }

    /// Waits for the first list, be it ZooKeeper's or that of a cache file which stands in for it.
    pub(crate) async fn listed(&self) {
        if let Some(Registered { directory, .. }) = self.registered() {
            let _ = directory.changes().wait_for(|()| directory.snapshot().is_known()).await;
        }
    }

    /// Whether the directory is being watched, so that a server's departure would be seen.
    pub(crate) fn is_watched(&self) -> bool {
        self.registered().is_some_and(|it| it.directory.age() == Some(Duration::ZERO))
    }

    /// Makes the directory read every record again.
    pub(crate) fn reread(&self) {
        self.registered().inspect(|it| it.directory.reread());
    }

    pub(crate) fn registry(&self) -> Option<&Registry> {
        self.registered().map(|it| &it.registry)
    }

    /// The latest records. A fixed list has none.
    pub(crate) fn snapshot(&self) -> Arc<zklb_registry::Snapshot> {
        self.registered().map(|it| it.directory.snapshot()).unwrap_or_default()
    }

    pub(crate) fn list_changes(&self) -> Changes<()> {
        Changes(self.registered().map(|it| it.directory.changes()))
    }

    pub(crate) fn setting_changes(&self) -> Changes<Arc<Document>> {
        Changes(self.registered().map(|it| it.settings.changes()))
    }

    /// The error to report while the list of servers has never been read, and `None` after that.
    pub(crate) fn why_unknown(&self) -> Option<ConnectError> {
        let Registered { registry, directory, .. } = self.registered()?;
        let error = || {
            let ensemble = registry.service().ensemble().to_string();
            match registry.zookeeper().rejection() {
                Some(cause) => ConnectError::Rejected { ensemble, cause },
                None => ConnectError::NoDirectory { ensemble },
            }
        };
        (!directory.snapshot().is_known()).then(error)
    }

    /// Whether ZooKeeper is connected, and the age of the directory. A fixed list has neither.
    #[cfg(feature = "metrics")]
    pub(crate) fn freshness(&self) -> Option<(bool, Option<Duration>)> {
        self.registered().map(|it| (it.registry.is_connected(), it.directory.age()))
    }

    pub(crate) fn begin_close(&self) {
        self.registered().inspect(|it| it.registry.zookeeper().begin_close());
    }

    /// Ends the ZooKeeper session, and saves any cache file.
    pub(crate) async fn close(&self) {
        if let Some(Registered { registry, directory, .. }) = self.registered() {
            tokio::join!(registry.close(), directory.flush());
        }
    }
}
