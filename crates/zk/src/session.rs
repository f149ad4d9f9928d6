//! The handle on a supervised session.

mod access;
#[cfg_attr(not(feature = "tls"), path = "session/no_certificates.rs")]
mod certificates;
mod connector;
mod diagnosis;
mod supervisor;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};
use zookeeper_client::{Client, Error};

use crate::config::Config;
use crate::config::connect_string::ConnectString;
use crate::config::grants::Grants;
use crate::config::path::NodePath;
use crate::lease::Lease;
use crate::lease::ledger::Ledger;
use crate::retry::{is_transient, pauses};
use crate::session::supervisor::Supervisor;

/// A ZooKeeper session that is reconnected, and replaced when it expires, until it is closed or its
/// last clone is dropped.
#[derive(Clone, Debug)]
pub struct ZooKeeper {
    client: watch::Receiver<Option<Client>>,
    ledger: watch::Receiver<Ledger>,
    rejection: watch::Receiver<Option<String>>,
    pub(crate) config: Arc<Config>,
    pub(crate) acl: Arc<Grants>,
    stop: Arc<DropGuard>,
}

impl ZooKeeper {
    /// Starts connecting in the background. Needs a tokio runtime.
    pub fn open(config: Config) -> Self {
        Self::start(config, false)
    }

    /// Like [`Self::open`], and keeps a [`Lease`] at the cost of eight tiny writes per session
    /// timeout.
    pub fn open_leased(config: Config) -> Self {
        Self::start(config, true)
    }

    fn start(config: Config, leased: bool) -> Self {
        let (config, stop) = (Arc::new(config), CancellationToken::new());
        let supervisor = Supervisor::new(config.clone(), leased);
        let (client, ledger) = (supervisor.client.subscribe(), supervisor.ledger.subscribe());
        let (rejection, acl) = (supervisor.connector.rejection.subscribe(), config.acl().into());
        crate::sys::spawn(supervisor.run(stop.clone()));
        Self { client, ledger, rejection, config, acl, stop: Arc::new(stop.drop_guard()) }
    }

    /// `path` below the connect string's chroot. Clients see the whole tree, so a missing chroot is
    /// created like any other missing parent.
    pub fn resolve(&self, path: &NodePath) -> NodePath {
        self.config.ensemble.chroot().join(path)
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

    /// Why the ensemble gives no session, if that is a matter of passwords or certificates.
    pub fn rejection(&self) -> Option<String> {
        self.rejection.borrow().clone()
    }

    /// Waits until there is no connected client.
    pub async fn disconnected(&self) {
        let _ = self.client.clone().wait_for(Option::is_none).await;
    }

    /// Runs `operation` on a connected client, and again after every broken connection or session.
    ///
    /// An earlier try may have taken effect. After [`Self::close`] it fails with `ClientClosed`.
    pub async fn retry<T, Attempt: Future<Output = Result<T, Error>>>(
        &self,
        mut operation: impl FnMut(Client) -> Attempt,
    ) -> Result<T, Error> {
        let mut pause = pauses();
        let tries = async {
            loop {
                match operation(self.connected().await).await {
                    Err(error) if is_transient(&error) => sleep(pause()).await,
                    outcome => return outcome,
                }
            }
        };
        self.stop.token().run_until_cancelled(tries).await.unwrap_or(Err(Error::ClientClosed))
    }

    /// Waits for a lease on `session`, or returns `None` once that session is over. Only a handle
    /// from [`Self::open_leased`] grants any.
    pub async fn lease(&self, session: i64) -> Option<Lease> {
        Lease::wait(self.ledger.clone(), session).await
    }

    /// The session timeout that was asked for.
    pub fn session_timeout(&self) -> Duration {
        self.config.session_timeout
    }

    /// The ensemble.
    pub fn ensemble(&self) -> &ConnectString {
        &self.config.ensemble
    }

    /// Ends the session, which removes its ephemeral nodes at once. Waits up to a second for
    /// ZooKeeper to confirm, and for borrowed clients to be dropped.
    pub async fn close(&self) {
        self.stop.token().cancel();
        let mut client = self.client.clone();
        while client.changed().await.is_ok() {}
    }
}
