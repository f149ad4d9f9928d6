//! The entry point: settings, and opening sessions.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;
use uuid::Uuid;
use zklb_registry::{Address, Service};
use zklb_wire::{HEARTBEATS, SessionId};

use crate::driver::Driver;
use crate::error::ConnectError;
use crate::events::{self, Events};
use crate::monitor::Monitor;
use crate::placer::Placer;
use crate::session::Session;

/// Where a client finds its servers. Made from a [`Service`] or a `Vec` of [`Address`]es.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Servers {
    /// In ZooKeeper.
    Registered(Service),
    /// In this list, with no ZooKeeper at all.
    Fixed(Vec<Address>),
}

impl From<Service> for Servers {
    fn from(service: Service) -> Self {
        Self::Registered(service)
    }
}

impl From<Vec<Address>> for Servers {
    fn from(addresses: Vec<Address>) -> Self {
        Self::Fixed(addresses)
    }
}

/// The settings of a [`Client`]. The service's live settings overrule them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) servers: Servers,
    pub(crate) heartbeat: Duration,
    pub(crate) connect_timeout: Duration,
}

impl Builder {
    /// How long a session stays quiet before it pings, from 10 ms to 5 min. Either side takes three
    /// silent intervals as death. The default is 2 s.
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        let interval = interval.clamp(*HEARTBEATS.start(), *HEARTBEATS.end());
        self.heartbeat = Duration::from_millis(interval.as_millis() as u64);
        self
    }

    /// How long `connect` looks for a server, and how long calls wait for one during a failover.
    /// The default is 10 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// Makes the client, which starts following ZooKeeper in the background. Needs a tokio runtime.
    pub fn build(self) -> Client {
        Client { placer: Arc::new(Placer::new(self)) }
    }
}

/// Opens sessions. Its clones and sessions share one ZooKeeper session and one view of the servers.
#[derive(Clone)]
pub struct Client {
    placer: Arc<Placer>,
}

impl Client {
    /// A client with the default settings. Needs a tokio runtime.
    pub fn new(servers: impl Into<Servers>) -> Self {
        Self::builder(servers).build()
    }

    /// The default settings, to change.
    pub fn builder(servers: impl Into<Servers>) -> Builder {
        Builder {
            servers: servers.into(),
            heartbeat: Duration::from_secs(2),
            connect_timeout: Duration::from_secs(10),
        }
    }

    /// Opens a session on the least loaded server. Pushes to it are discarded.
    ///
    /// While no server takes it, this keeps trying until the connect timeout.
    pub async fn connect(&self) -> Result<Session, ConnectError> {
        self.connect_with_events().await.map(|(session, _)| session)
    }

    /// Like [`Self::connect`], with the session's pushes, moves and failovers as a stream.
    pub async fn connect_with_events(&self) -> Result<(Session, Events), ConnectError> {
        let id = SessionId(Uuid::new_v4().into_bytes());
        let placed =
            timeout(self.placer.connect_timeout(), self.placer.place(id, Bytes::new())).await;
        let placed = placed.map_err(|_| self.obstacle().unwrap_or(ConnectError::TimedOut))?;
        let (outlet, events) = events::channel();
        Ok((Driver::spawn(id, self.placer.clone(), placed, outlet), events))
    }

    /// Why the latest attempt to place a session failed, unless one has succeeded since.
    pub fn obstacle(&self) -> Option<ConnectError> {
        self.placer.obstacle()
    }

    /// The known servers in order of address, each with the number of this client's sessions on it.
    pub fn sessions_by_server(&self) -> Vec<(Address, u32)> {
        self.placer.view.sessions_by_server()
    }

    /// The client's metrics and readiness. It counts and times nothing until this is first called.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.placer.clone())
    }

    /// Ends the ZooKeeper session, before the process exits. Sessions go on with the servers that
    /// are known now.
    pub async fn close(&self) {
        self.placer.view.close().await;
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
