//! The task behind a [`ZooKeeper`](crate::ZooKeeper): connect, follow the state, start over.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use zklb_log::{info, warn};
use zookeeper_client::{Client, SessionState};

use crate::config::Config;
use crate::lease::ledger::Ledger;
use crate::lease::renew;
use crate::session::connector::Connector;

const CLOSE_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Supervisor {
    leased: bool,
    pub(crate) connector: Connector,
    pub(crate) client: watch::Sender<Option<Client>>,
    pub(crate) ledger: watch::Sender<Ledger>,
}

impl Supervisor {
    pub(crate) fn new(config: Arc<Config>, leased: bool) -> Self {
        let connector = Connector::new(config, leased);
        Self {
            leased,
            connector,
            client: watch::Sender::default(),
            ledger: watch::Sender::default(),
        }
    }

    pub(crate) async fn run(mut self, stop: CancellationToken) {
        let mut previous = None;
        while let Some((client, began)) =
            stop.run_until_cancelled(self.connector.connect(previous.take())).await
        {
            let (session, timeout) = (client.session_id().0, client.session_timeout());
            self.ledger.send_modify(|ledger| ledger.connected(session, timeout, began));
            tokio::select! {
                () = stop.cancelled() => {}
                () = follow(&client, &self.client, &mut self.connector) => {}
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

/// Publishes `client` whenever it is connected, until it ends.
async fn follow(
    client: &Client,
    publish: &watch::Sender<Option<Client>>,
    connector: &mut Connector,
) {
    let mut states = client.state_watcher();
    let mut state = states.state();
    while !state.is_terminated() {
        publish.send_replace((state == SessionState::SyncConnected).then(|| client.clone()));
        if state == SessionState::Disconnected {
            warn!("lost the connection to ZooKeeper; reconnecting");
            connector.renew_certificates().await;
        }
        state = states.changed().await;
        if state == SessionState::SyncConnected {
            info!("reconnected to ZooKeeper");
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
