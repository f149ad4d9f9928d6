//! Opening or resuming a session, with retries for as long as it takes, and logging why there is none meanwhile.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use zklb_log::{info, warn};
use zklb_net::sys::uptime;
use zklb_net::{Address, Backoff};

use crate::client::error::Error;
use crate::client::types::Session;
use crate::client::{Client, ConnectOptions};
use crate::config::Config;
use crate::lease::state::LeaseState;
use crate::session::diagnosis::{Diagnosis, diagnose};
use crate::session::nodes;

/// The lowest limit on a node's silence. A healthy node can be quiet for this long while it writes to disk.
const MIN_SILENCE: Duration = Duration::from_secs(1);
const DIAGNOSIS_GAP: Duration = Duration::from_secs(2);
const EXPOSED_PASSWORD: &str = "a digest password would cross the network in the clear; use Config::tls or \
    Credentials::sasl, or accept that with Config::allow_cleartext_password";

pub(crate) struct Connector {
    config: Arc<Config>,
    leased: bool,
    #[cfg(feature = "tls")]
    certificates: super::certificates::Reloader,
    lease_state: watch::Sender<LeaseState>,
    /// The session to resume. Resuming is always tried first: a restarted ensemble revives the session and its znodes
    /// however long the outage was, so a new session would leave stale znodes behind.
    session: Option<Session>,
    /// The node of the last connection, and the timeout that it granted.
    last: Option<(Address, Duration)>,
    /// The cause, while the ensemble is reachable but refuses us.
    pub(crate) rejection: watch::Sender<Option<String>>,
}

impl Connector {
    pub(crate) fn new(
        config: Arc<Config>,
        leased: bool,
        lease_state: watch::Sender<LeaseState>,
    ) -> Self {
        Self {
            config,
            leased,
            #[cfg(feature = "tls")]
            certificates: Default::default(),
            lease_state,
            session: None,
            last: None,
            rejection: watch::Sender::default(),
        }
    }

    /// Connects on the last session or, if that has expired, on a new one.
    pub(crate) async fn connect(&mut self) -> Client {
        if self.config.exposes_password() {
            warn!("not connecting to ZooKeeper at {}: {EXPOSED_PASSWORD}", self.config.ensemble);
            self.rejection.send_replace(Some(EXPOSED_PASSWORD.into()));
            return pending().await;
        }
        let config = self.config.clone();
        let rejection = self.rejection.clone();
        let (failure, failures) = watch::channel(Error::Unreachable);
        let tries = async {
            let mut backoff = Backoff::default();
            loop {
                #[cfg(feature = "tls")]
                if let Some(tls) = config.tls.clone() {
                    self.certificates.reload(tls).await;
                }
                match self.try_each_node().await {
                    Ok(client) => return client,
                    Err(Error::SessionExpired) if self.session.take().is_some() => {
                        self.lease_state.send_modify(LeaseState::revoke);
                        warn!("the ZooKeeper session has expired; opening a new one");
                    }
                    Err(error) => {
                        failure.send_replace(error);
                        sleep(backoff.next_pause()).await;
                    }
                }
            }
        };
        // The diagnosis runs concurrently, so that probing a silent node does not delay the next attempt.
        let client = tokio::select! {
            client = tries => client,
            never = report(failures, &config, &rejection) => match never {},
        };
        rejection.send_replace(None);
        client
    }

    async fn try_each_node(&mut self) -> Result<Client, Error> {
        for node in nodes::dial_order(&self.config, self.last.as_ref().map(|(node, _)| node)).await
        {
            match self.try_node(node).await {
                Err(Error::Unreachable) => {}
                outcome => return outcome,
            }
        }
        Err(Error::Unreachable)
    }

    async fn try_node(&mut self, node: Address) -> Result<Client, Error> {
        // A node applies its limits to our session's timeout as soon as it hears of the session, and its answer may be
        // lost. So while the lease relies on the old timeout, a throwaway session finds out the new one first.
        if !self.lease_state.borrow().until_expiry(uptime()).is_zero() {
            let probe = self.open(&node, None).await?;
            let granted = probe.session().timeout;
            self.lease_state.send_modify(|state| state.limit(granted, uptime()));
            probe.close().await;
        }
        let began = uptime();
        let client = self.open(&node, self.session.clone()).await?;
        let Session { id, timeout: granted, .. } = *client.session();
        self.lease_state.send_modify(|state| state.connected(id, granted, began, uptime()));
        let is_resumed = self.session.replace(client.session().clone()).is_some();

        let Config { ensemble, session_timeout: wanted, .. } = &*self.config;
        let before = self.last.replace((node, granted)).map(|(_, granted)| granted);
        if granted != before.unwrap_or(*wanted) {
            warn!("ZooKeeper grants a session timeout of {granted:?}, where we ask for {wanted:?}");
        }
        if before.is_some() {
            // The node may lag behind what we have seen and written.
            let _ = client.sync().await;
        }
        match is_resumed {
            true => info!("reconnected to ZooKeeper"),
            false => info!("connected to ZooKeeper at {ensemble}"),
        }
        Ok(client)
    }

    async fn open(&self, node: &Address, resume: Option<Session>) -> Result<Client, Error> {
        let config = &self.config;
        // By default a node may hang for 0.4 session timeouts, and two such waits would outlast the lease.
        let timeout = self.last.as_ref().map_or(config.session_timeout, |(_, granted)| *granted);
        let silence_limit = (timeout / 6).max(MIN_SILENCE).min(timeout * 2 / 5);
        let options = ConnectOptions {
            node: node.clone(),
            session_timeout: config.session_timeout,
            silence_limit: self.leased.then_some(silence_limit),
            resume,
            credentials: config.credentials.clone(),
            tls: config.tls.clone(),
            acl: config.acl(),
        };
        Client::connect(options).await
    }
}

/// Logs the cause of the failures, and again whenever it changes.
async fn report(
    mut failures: watch::Receiver<Error>,
    config: &Config,
    rejection: &watch::Sender<Option<String>>,
) -> Infallible {
    let mut reported = None;
    loop {
        let _ = failures.changed().await;
        let error = failures.borrow_and_update().clone();
        let diagnosis = diagnose(&error, config).await;
        rejection.send_replace(
            matches!(diagnosis, Diagnosis::Rejected(_)).then(|| diagnosis.to_string()),
        );
        if reported.as_ref() != Some(&diagnosis) {
            warn!("waiting for ZooKeeper at {}: {}", config.ensemble, reported.insert(diagnosis));
        }
        sleep(DIAGNOSIS_GAP).await;
    }
}
