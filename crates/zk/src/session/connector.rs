//! Getting a session, however long that takes, and saying meanwhile why there is none.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use zklb_log::{info, warn};
use zklb_net::Backoff;
use zookeeper_client::{Client, Error, SessionInfo};

use crate::config::Config;
use crate::lease::ledger::Ledger;
use crate::session::certificates::Certificates;
use crate::session::connection::Connection;
use crate::session::diagnosis::{Diagnosis, diagnose};
use crate::session::nodes;
use zklb_net::Address;
use zklb_net::sys::uptime;

/// A healthy node can be this quiet while it writes to disk.
const MIN_SILENCE: Duration = Duration::from_secs(1);
const DIAGNOSIS_GAP: Duration = Duration::from_secs(2);
const EXPOSED_PASSWORD: &str = "a digest password would cross the network in the clear; use Config::tls or \
    Credentials::sasl, or accept that with Config::allow_cleartext_password";

pub(crate) struct Connector {
    config: Arc<Config>,
    leased: bool,
    certificates: Option<Certificates>,
    ledger: watch::Sender<Ledger>,
    /// The session to resume. A restarted ensemble revives it and its nodes however long the outage was, so a
    /// new one would leave ghosts.
    session: Option<SessionInfo>,
    /// The node of the last connection, and the timeout that it granted.
    last: Option<(Address, Duration)>,
    /// Set while the ensemble is there, and will not have us.
    pub(crate) rejection: watch::Sender<Option<String>>,
}

impl Connector {
    pub(crate) fn new(config: Arc<Config>, leased: bool, ledger: watch::Sender<Ledger>) -> Self {
        let certificates = config.tls.clone().map(Certificates::new);
        let (session, last, rejection) = Default::default();
        Self { config, leased, certificates, ledger, session, last, rejection }
    }

    /// A connection on the last session or, once that has expired, on a new one.
    pub(crate) async fn connect(&mut self) -> Connection {
        if self.config.exposes_password() {
            warn!("not connecting to ZooKeeper at {}: {EXPOSED_PASSWORD}", self.config.ensemble);
            self.rejection.send_replace(Some(EXPOSED_PASSWORD.into()));
            return pending().await;
        }
        let config = self.config.clone();
        let rejection = self.rejection.clone();
        let (failure, failures) = watch::channel(Error::NoHosts);
        let tries = async {
            let mut backoff = Backoff::default();
            loop {
                if let Some(certificates) = &mut self.certificates {
                    certificates.renew().await;
                }
                match self.try_each_node().await {
                    Ok(connection) => return connection,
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
        let connection = tokio::select! {
            connection = tries => connection,
            never = report(failures, &config, &rejection) => match never {},
        };
        rejection.send_replace(None);
        connection
    }

    async fn try_each_node(&mut self) -> Result<Connection, Error> {
        for node in nodes::in_turn(&self.config, self.last.as_ref().map(|(node, _)| node)).await {
            match self.try_node(node).await {
                Err(Error::NoHosts | Error::Timeout) => {}
                outcome => return outcome,
            }
        }
        Err(Error::NoHosts)
    }

    async fn try_node(&mut self, node: Address) -> Result<Connection, Error> {
        // A node applies its limits to our session as soon as it hears of it, and its answer may be lost. So
        // while the lease counts on the old timeout, a spare session finds the new one out first.
        if !self.ledger.borrow().until_expiry(uptime()).is_zero() {
            let spare = self.open(&node, None).await?;
            let granted = spare.client.session_timeout();
            self.ledger.send_modify(|ledger| ledger.limit(granted, uptime()));
            spare.close().await;
        }
        let began = uptime();
        let connection = self.open(&node, self.session.clone()).await?;
        let session = connection.client.session_id().0;
        let granted = connection.client.session_timeout();
        self.ledger.send_modify(|ledger| ledger.connected(session, granted, began, uptime()));
        let is_resumed = self.session.replace(connection.client.clone().into_session()).is_some();

        let Config { ensemble, session_timeout: wanted, .. } = &*self.config;
        let before = self.last.replace((node, granted)).map(|(_, granted)| granted);
        if granted != before.unwrap_or(*wanted) {
            warn!("ZooKeeper grants a session timeout of {granted:?}, where we ask for {wanted:?}");
        }
        if before.is_some() {
            // The node may lag behind what we have seen and written.
            let _ = connection.lost.run_until_cancelled(connection.client.sync("/")).await;
        }
        match is_resumed {
            true => info!("reconnected to ZooKeeper"),
            false => info!("connected to ZooKeeper at {ensemble}"),
        }
        Ok(connection)
    }

    async fn open(
        &self,
        node: &Address,
        session: Option<SessionInfo>,
    ) -> Result<Connection, Error> {
        let Config { session_timeout, credentials, .. } = &*self.config;
        let mut connector =
            Client::connector().with_session_timeout(*session_timeout).with_fail_eagerly();
        if self.leased {
            // The client waits 0.4 T on a node that hangs, and two such waits would outlast the lease.
            let timeout = self.last.as_ref().map_or(*session_timeout, |(_, granted)| *granted);
            let limit = (timeout / 6).max(MIN_SILENCE).min(timeout * 2 / 5);
            connector = connector.with_connection_timeout(limit);
        }
        if let Some(session) = session {
            connector = connector.with_session(session);
        }
        if let Some(credentials) = credentials {
            connector = credentials.sign_in(connector);
        }
        match &self.certificates {
            Some(certificates) => Connection::open(certificates.connect(connector, node)).await,
            None => Connection::open(connector.connect(&nodes::for_client(node))).await,
        }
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
