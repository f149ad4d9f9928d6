//! Getting a session, however long that takes, and saying meanwhile why there is none.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use zklb_log::{info, warn};
use zookeeper_client::{Client, Error, SessionInfo};

use crate::config::Config;
use crate::config::credentials::Scheme;
use crate::lease::ledger::Moment;
use crate::retry::pauses;
use crate::session::certificates::Certificates;
use crate::session::diagnosis::{Diagnosis, diagnose};
use crate::sys::uptime;

/// A healthy node can be this quiet while it writes to disk.
const MIN_SILENCE: Duration = Duration::from_secs(1);
const DIAGNOSIS_GAP: Duration = Duration::from_secs(2);

pub(crate) struct Connector {
    config: Arc<Config>,
    leased: bool,
    certificates: Option<Certificates>,
    /// Set while the ensemble is there, and will not have us.
    pub(crate) rejection: watch::Sender<Option<String>>,
}

impl Connector {
    pub(crate) fn new(config: Arc<Config>, leased: bool) -> Self {
        let is_remote = config.ensemble.nodes().iter().any(|node| !node.host().is_loopback());
        let is_digest = config.credentials.as_ref().is_some_and(|own| own.scheme == Scheme::Digest);
        if is_digest && is_remote && config.tls.is_none() {
            warn!("the password for ZooKeeper crosses the network in the clear; use TLS or SASL");
        }
        let certificates = config.tls.clone().map(Certificates::new);
        Self { config, leased, certificates, rejection: watch::Sender::default() }
    }

    /// A client, and when the successful try began.
    ///
    /// A client gives its session up after an outage, but a restarted ensemble revives that session and
    /// its nodes. Resuming `previous` first keeps them ours, where a new session would leave ghosts.
    pub(crate) async fn connect(&mut self, mut previous: Option<SessionInfo>) -> (Client, Moment) {
        let (config, rejection) = (self.config.clone(), self.rejection.clone());
        let (failure, failures) = watch::channel(Error::NoHosts);
        let tries = async {
            let mut pause = pauses();
            loop {
                let began = uptime();
                match self.try_once(previous.clone()).await {
                    Ok(client) => return (client, began),
                    Err(Error::SessionExpired) if previous.take().is_some() => {
                        warn!("the ZooKeeper session has expired; opening a new one");
                    }
                    Err(error) => {
                        failure.send_replace(error);
                        sleep(pause()).await;
                        self.renew_certificates().await;
                    }
                }
            }
        };
        // Side by side, so that asking a silent node holds no try up.
        let (client, began) = tokio::select! {
            connected = tries => connected,
            never = report(failures, &config, &rejection) => match never {},
        };
        rejection.send_replace(None);
        let (granted, wanted) = (client.session_timeout(), config.session_timeout);
        if granted != wanted {
            warn!("ZooKeeper grants a session timeout of {granted:?}, not {wanted:?}");
        }
        info!("connected to ZooKeeper at {}", config.ensemble);
        (client, began)
    }

    pub(crate) async fn renew_certificates(&mut self) {
        if let Some(certificates) = &mut self.certificates {
            certificates.renew().await;
        }
    }

    /// One round of the nodes, because the client's own back-off has no cap.
    async fn try_once(&mut self, session: Option<SessionInfo>) -> Result<Client, Error> {
        let Config { ensemble, session_timeout, credentials, .. } = &*self.config;
        let mut connector =
            Client::connector().with_session_timeout(*session_timeout).with_fail_eagerly();
        if self.leased {
            // The client waits 0.4 T on a node that hangs, and may then try the same one again, which
            // would outlast the lease.
            let limit = (*session_timeout / 6).max(MIN_SILENCE).min(*session_timeout * 2 / 5);
            connector = connector.with_connection_timeout(limit);
        }
        if let Some(session) = session {
            connector = connector.with_session(session);
        }
        if let Some(credentials) = credentials {
            connector = credentials.sign_in(connector);
        }
        match &mut self.certificates {
            Some(certificates) => certificates.connect(connector, ensemble).await,
            None => connector.connect(&ensemble.for_client()).await,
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
