//! The handle on a supervised session.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use zookeeper_client::Client;

use crate::connect_string::ConnectString;
use crate::path::NodePath;
use crate::supervisor::supervise;

/// How to reach an ensemble.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) ensemble: ConnectString,
    pub(crate) session_timeout: Duration,
}

impl Config {
    /// The ensemble, with a session timeout of 6 s.
    pub fn new(ensemble: ConnectString) -> Self {
        Self { ensemble, session_timeout: Duration::from_secs(6) }
    }

    /// How long ZooKeeper keeps a silent session, from 100 ms to 24 h. The ensemble may narrow it.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.session_timeout = timeout.clamp(Duration::from_millis(100), Duration::from_hours(24));
        self
    }

    /// The ensemble.
    pub fn ensemble(&self) -> &ConnectString {
        &self.ensemble
    }
}

/// A ZooKeeper session that is reconnected, and replaced when it expires, until it is closed or its
/// last clone is dropped.
#[derive(Clone, Debug)]
pub struct ZooKeeper {
    client: watch::Receiver<Option<Client>>,
    chroot: NodePath,
    stop: Arc<DropGuard>,
}

impl ZooKeeper {
    /// Starts connecting in the background. Needs a tokio runtime.
    pub fn open(config: Config) -> Self {
        let (publish, client) = watch::channel(None);
        let (chroot, stop) = (config.ensemble.chroot().clone(), CancellationToken::new());
        tokio::spawn(supervise(config, publish, stop.clone()));
        Self { client, chroot, stop: Arc::new(stop.drop_guard()) }
    }

    /// `path` below the connect string's chroot. Clients see the whole tree, so a missing chroot is
    /// created like any other missing parent.
    pub fn resolve(&self, path: &NodePath) -> NodePath {
        self.chroot.join(path)
    }

    /// The client, if it is connected now.
    pub fn current(&self) -> Option<Client> {
        self.client.borrow().clone()
    }

    /// Waits until there is a connected client. After [`Self::close`] there never is.
    ///
    /// Use one-shot watches only: they survive a reconnect, and fire when their client ends.
    /// Persistent watches are lost without a word.
    pub async fn connected(&self) -> Client {
        let mut client = self.client.clone();
        match client.wait_for(Option::is_some).await.ok().and_then(|client| client.clone()) {
            Some(client) => client,
            None => std::future::pending().await,
        }
    }

    /// Ends the session, which removes its ephemeral nodes at once. Waits up to a second for
    /// ZooKeeper to confirm, and for borrowed clients to be dropped.
    pub async fn close(&self) {
        self.stop.token().cancel();
        let mut client = self.client.clone();
        while client.changed().await.is_ok() {}
    }
}
