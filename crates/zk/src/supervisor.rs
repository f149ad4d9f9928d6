//! The task behind a [`ZooKeeper`](crate::ZooKeeper): connect, follow the state, start over.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::lookup_host;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use zookeeper_client::{Client, Error, SessionInfo, SessionState};

use crate::connect_string::ConnectString;
use crate::lease::{now, renew};
use crate::ledger::{Ledger, Moment};
use crate::retry::pauses;
use crate::session::Config;

/// A healthy node can be this quiet while it writes to disk.
const MIN_SILENCE: Duration = Duration::from_secs(1);
const CLOSE_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Supervisor {
    config: Arc<Config>,
    leased: bool,
    pub(crate) client: watch::Sender<Option<Client>>,
    pub(crate) ledger: watch::Sender<Ledger>,
}

impl Supervisor {
    pub(crate) fn new(config: Arc<Config>, leased: bool) -> Self {
        Self { config, leased, client: watch::Sender::default(), ledger: watch::Sender::default() }
    }

    pub(crate) async fn run(self, stop: CancellationToken) {
        let mut previous = None;
        while let Some((client, began)) =
            stop.run_until_cancelled(connect(&self.config, self.leased, previous.take())).await
        {
            let (session, timeout) = (client.session_id().0, client.session_timeout());
            self.ledger.send_modify(|ledger| ledger.connected(session, timeout, began));
            tokio::select! {
                () = stop.cancelled() => {}
                () = follow(&client, &self.client) => {}
                never = renew(&client, &self.ledger), if self.leased => match never {},
            }
            // The lease ends before the session's nodes can go.
            self.ledger.send_modify(Ledger::revoke);
            self.client.send_replace(None);
            if stop.is_cancelled() {
                return close(client).await;
            }
            previous = Some(client.into_session());
        }
    }
}

/// Connects, however long it takes, and tells when the successful try began.
///
/// A client gives its session up after an outage, but a restarted ensemble revives that session and
/// its nodes. Resuming `previous` first keeps them ours, where a new session would leave ghosts.
async fn connect(
    config: &Config,
    leased: bool,
    mut previous: Option<SessionInfo>,
) -> (Client, Moment) {
    let Config { ensemble, session_timeout } = config;
    let (mut pause, mut reported) = (pauses(), false);
    loop {
        // One round of the nodes at a time, because the client's own back-off has no cap.
        let mut connector =
            Client::connector().with_session_timeout(*session_timeout).with_fail_eagerly();
        if leased {
            // The client waits 0.4 T on a node that hangs, and may then try the same one again, which
            // would outlast the lease.
            let limit = (*session_timeout / 6).max(MIN_SILENCE).min(*session_timeout * 2 / 5);
            connector = connector.with_connection_timeout(limit);
        }
        if let Some(session) = &previous {
            connector = connector.with_session(session.clone());
        }
        let began = now();
        match connector.connect(&ensemble.for_client()).await {
            Ok(client) => {
                let granted = client.session_timeout();
                if granted != *session_timeout {
                    warn!(
                        "ZooKeeper grants a session timeout of {granted:?}, not {session_timeout:?}"
                    );
                }
                info!("connected to ZooKeeper at {ensemble}");
                return (client, began);
            }
            Err(Error::SessionExpired) if previous.take().is_some() => {
                warn!("the ZooKeeper session has expired; opening a new one");
                continue;
            }
            Err(error) if !reported => {
                warn!("waiting for ZooKeeper at {ensemble}: {}", explain(error, ensemble).await);
                reported = true;
            }
            Err(_) => {}
        }
        sleep(pause()).await;
    }
}

async fn explain(error: Error, ensemble: &ConnectString) -> String {
    if !matches!(error, Error::NoHosts | Error::Timeout) {
        return error.to_string();
    }
    for node in ensemble.nodes() {
        if lookup_host(node.as_pair()).await.is_err() {
            return format!("the name {} does not resolve", node.host());
        }
    }
    r#"no node answers; check the address, or start one with "zklb zookeeper""#.into()
}

/// Publishes `client` whenever it is connected, until it ends.
async fn follow(client: &Client, publish: &watch::Sender<Option<Client>>) {
    let mut states = client.state_watcher();
    let mut state = states.state();
    while !state.is_terminated() {
        publish.send_replace((state == SessionState::SyncConnected).then(|| client.clone()));
        state = states.changed().await;
        match state {
            SessionState::SyncConnected => info!("reconnected to ZooKeeper"),
            SessionState::Disconnected => warn!("lost the connection to ZooKeeper; reconnecting"),
            _ => {}
        }
    }
}

/// The client has no `close`. It ends its session once its last clone is gone, and a process that
/// exits before then leaves its nodes behind for a session timeout.
async fn close(client: Client) {
    let mut states = client.state_watcher();
    drop(client);
    if states.state() == SessionState::SyncConnected {
        let _ = timeout(CLOSE_WAIT, states.changed()).await;
    }
}
