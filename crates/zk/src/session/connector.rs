//! Getting a session, however long that takes, and saying meanwhile why there is none.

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
use crate::lease::ledger::Ledger;
use crate::session::diagnosis::{Diagnosis, diagnose};
use crate::session::nodes;

/// A healthy node can be this quiet while it writes to disk.
const MIN_SILENCE: Duration = Duration::from_secs(1);
const DIAGNOSIS_GAP: Duration = Duration::from_secs(2);
const EXPOSED_PASSWORD: &str = "a digest password would cross the network in the clear; use Config::tls or \
    Credentials::sasl, or accept that with Config::allow_cleartext_password";

pub(crate) struct Connector {
    config: Arc<Config>,
    leased: bool,
    #[cfg(feature = "tls")]
    certificates: super::certificates::Reloader,
    ledger: watch::Sender<Ledger>,
    /// The session to resume. A restarted ensemble revives it and its nodes however long the outage was, so a
    /// new one would leave ghosts.
    session: Option<Session>,
    /// The node of the last connection, and the timeout that it granted.
    last: Option<(Address, Duration)>,
    /// Set while the ensemble is there, and will not have us.
    pub(crate) rejection: watch::Sender<Option<String>>,
}

impl Connector {
    pub(crate) fn new(config: Arc<Config>, leased: bool, ledger: watch::Sender<Ledger>) -> Self {
        Self {
            config,
            leased,
            #[cfg(feature = "tls")]
            certificates: Default::default(),
            ledger,
            session: None,
            last: None,
            rejection: watch::Sender::default(),
        }
    }

    /// A connection on the last session or, once that has expired, on a new one.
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
                        self.ledger.send_modify(Ledger::revoke);
                        warn!("the ZooKeeper session has expired; opening a new one");
                    }
                    Err(error) => {
                        failure.send_replace(error);
                        sleep(backoff.next_pause()).await;
                    }
                }
            }
        };
        // Side by side, so that asking a silent node holds no try up.
        let client = tokio::select! {
            client = tries => client,
            never = report(failures, &config, &rejection) => match never {},
        };
        rejection.send_replace(None);
        client
    }

    async fn try_each_node(&mut self) -> Result<Client, Error> {
        for node in nodes::in_turn(&self.config, self.last.as_ref().map(|(node, _)| node)).await {
            match self.try_node(node).await {
                Err(Error::Unreachable) => {}
                outcome => return outcome,
            }
        }
        Err(Error::Unreachable)
    }

    async fn try_node(&mut self, node: Address) -> Result<Client, Error> {
        // A node applies its limits to our session as soon as it hears of it, and its answer may be lost. So
        // while the lease counts on the old timeout, a spare session finds the new one out first.
        if !self.ledger.borrow().until_expiry(uptime()).is_zero() {
            let spare = self.open(&node, None).await?;
            let granted = spare.session().timeout;
            self.ledger.send_modify(|ledger| ledger.limit(granted, uptime()));
            spare.close().await;
        }
        let began = uptime();
        let client = self.open(&node, self.session.clone()).await?;
        let Session { id, timeout: granted, .. } = *client.session();
        self.ledger.send_modify(|ledger| ledger.connected(id, granted, began, uptime()));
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
