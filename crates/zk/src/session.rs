//! The handle on a supervised session.

mod access;
#[cfg(feature = "tls")]
mod certificates;
mod connector;
mod diagnosis;
mod nodes;
mod share;
mod supervisor;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};
use zklb_net::Backoff;

use crate::client::Client;
use crate::client::error::Error;
use crate::config::Config;
use crate::config::connect_string::ConnectString;
use crate::config::path::NodePath;
use crate::lease::Lease;
use crate::lease::state::LeaseState;
pub use crate::session::share::Ephemeral;
use crate::session::share::{Ephemerals, Share};
use crate::session::supervisor::Supervisor;

/// A ZooKeeper session that is reconnected, and replaced when it expires, until it is closed or its
/// last clone is dropped.
#[derive(Clone, Debug)]
pub struct ZooKeeper {
    client: watch::Receiver<Option<Client>>,
    lease_state: watch::Receiver<LeaseState>,
    rejection: watch::Receiver<Option<String>>,
    pub(crate) config: Arc<Config>,
    stop: Arc<DropGuard>,
    share: Option<Arc<Share>>,
    ephemerals: Ephemerals,
}

impl ZooKeeper {
    /// Starts connecting in the background, or joins the session of a [shared](Config::shared) `config`. Needs a tokio
    /// runtime.
    pub fn open(config: Config) -> Self {
        Self::join_shared(&config).unwrap_or_else(|| Self::start(config, false))
    }

    /// Like [`Self::open`], and keeps a [`Lease`] at the cost of eight tiny writes per session
    /// timeout.
    pub fn open_leased(config: Config) -> Self {
        Self::join_shared(&config).unwrap_or_else(|| Self::start(config, true))
    }

    fn start(config: Config, leased: bool) -> Self {
        let config = Arc::new(config);
        let stop = CancellationToken::new();
        let supervisor = Supervisor::new(config.clone(), leased);
        let client = supervisor.client.subscribe();
        let lease_state = supervisor.lease_state.subscribe();
        let rejection = supervisor.connector.rejection.subscribe();
        zklb_net::sys::spawn(supervisor.run(stop.clone()));
        let stop = Arc::new(stop.drop_guard());
        Self {
            client,
            lease_state,
            rejection,
            config,
            stop,
            share: None,
            ephemerals: Ephemerals::default(),
        }
    }

    /// Puts `path` below the connect string's chroot. The [`Client`] sees the whole tree, so a missing chroot is
    /// created like any other missing parent.
    pub fn resolve(&self, path: &NodePath) -> NodePath {
        self.config.ensemble.chroot().join(path)
    }

    /// The client, if it is connected now.
    pub fn current(&self) -> Option<Client> {
        self.client.borrow().clone().filter(|_| !self.is_closed_share())
    }

    /// Waits until there is a connected client. After [`Self::close`] it waits for ever.
    ///
    /// The client serves one connection, after which its calls fail and its watches never fire. So set watches only
    /// within [`Self::while_connected`] or [`Self::retry`].
    pub async fn connected(&self) -> Client {
        let mut client = self.client.clone();
        let is_open =
            |now: &Option<Client>| now.as_ref().is_some_and(|it| !it.lost().is_cancelled());
        match client.wait_for(is_open).await.ok().and_then(|now| now.clone()) {
            Some(client) if !self.is_closed_share() => client,
            _ => std::future::pending().await,
        }
    }

    /// Why the ensemble gives no session, if that is a matter of passwords or certificates.
    pub fn rejection(&self) -> Option<String> {
        self.rejection.borrow().clone()
    }

    /// Waits until the present connection, if there is one, has ended.
    pub async fn disconnected(&self) {
        let lost = self.client.borrow().as_ref().map(|client| client.lost().clone());
        if let Some(lost) = lost {
            self.stop.token().run_until_cancelled(lost.cancelled()).await;
        }
    }

    /// Runs `work` on a connected client, and fails it with `ConnectionLoss` when that connection ends. The caller must
    /// read and watch again on the next connection, where the ensemble may even have older data.
    pub async fn while_connected<T, Work: Future<Output = Result<T, Error>>>(
        &self,
        work: impl FnOnce(Client) -> Work,
    ) -> Result<T, Error> {
        let client = self.connected().await;
        tokio::select! {
            biased;
            outcome = work(client.clone()) => outcome,
            () = client.lost().cancelled() => Err(Error::ConnectionLoss),
            // `work` is dropped on a close, because its client would keep the session open.
            () = self.stop.token().cancelled() => Err(Error::ClientClosed),
        }
    }

    /// Runs `operation` on a connected client, and again after every broken connection or session.
    ///
    /// An earlier try may have taken effect. After [`Self::close`] it fails with `ClientClosed`.
    pub async fn retry<T, Attempt: Future<Output = Result<T, Error>>>(
        &self,
        mut operation: impl FnMut(Client) -> Attempt,
    ) -> Result<T, Error> {
        let mut backoff = Backoff::default();
        let tries = async {
            loop {
                match self.while_connected(&mut operation).await {
                    Err(error) if error.is_transient() => sleep(backoff.next_pause()).await,
                    outcome => return outcome,
                }
            }
        };
        tokio::select! {
            biased;
            () = self.stop.token().cancelled() => Err(Error::ClientClosed),
            outcome = tries => outcome,
        }
    }

    /// Waits for a lease on `session`, or returns `None` once that session is over. Only a handle
    /// from [`Self::open_leased`] grants any.
    pub async fn lease(&self, session: i64) -> Option<Lease> {
        let closed = self.stop.token();
        closed
            .run_until_cancelled(Lease::wait(self.lease_state.clone(), session, closed.clone()))
            .await?
    }

    /// The session timeout that was asked for.
    pub fn session_timeout(&self) -> Duration {
        self.config.session_timeout
    }

    /// The ensemble.
    pub fn ensemble(&self) -> &ConnectString {
        &self.config.ensemble
    }

    /// Like [`Self::close`], in the background.
    pub fn begin_close(&self) {
        self.stop.token().cancel();
    }

    /// Waits until [`Self::begin_close`] has been called.
    pub async fn closing(&self) {
        self.stop.token().cancelled().await;
    }

    /// Ends the session, which removes its ephemeral nodes at once. Waits up to a second for
    /// ZooKeeper to confirm, and for borrowed clients to be dropped.
    pub async fn close(&self) {
        self.begin_close();
        if let Some(share) = &self.share {
            return share.close().await;
        }
        let mut client = self.client.clone();
        while client.changed().await.is_ok() {}
    }
}
