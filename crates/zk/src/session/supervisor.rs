//! The task behind a [`ZooKeeper`](crate::ZooKeeper). It connects, publishes the client, renews any lease, and starts
//! over when the connection is lost.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use zklb_log::warn;
use zklb_net::Backoff;

use crate::client::Client;
use crate::config::Config;
use crate::lease::state::LeaseState;
use crate::lease::{notice_suspensions, renew};
use crate::session::connector::Connector;

/// If a connection breaks sooner than this, the next attempt is delayed by a backoff.
const SETTLED_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Supervisor {
    leased: bool,
    pub(crate) connector: Connector,
    pub(crate) client: watch::Sender<Option<Client>>,
    pub(crate) lease_state: watch::Sender<LeaseState>,
}

impl Supervisor {
    pub(crate) fn new(config: Arc<Config>, leased: bool) -> Self {
        let lease_state = watch::Sender::default();
        let connector = Connector::new(config, leased, lease_state.clone());
        Self { leased, connector, client: watch::Sender::default(), lease_state }
    }

    pub(crate) async fn run(mut self, stop: CancellationToken) {
        let lease_state = self.lease_state.clone();
        let leased = self.leased;
        // The lease is revoked before any client is dropped, since that closes the session and removes its znodes.
        let stopped = stop.cancelled().map(|()| lease_state.send_modify(LeaseState::revoke));
        tokio::select! {
            biased;
            () = stopped => {}
            never = self.stay_connected() => match never {},
            never = notice_suspensions(&lease_state), if leased => match never {},
        }
        if let Some(client) = self.client.send_replace(None) {
            client.close().await;
        }
    }

    async fn stay_connected(&mut self) -> Infallible {
        let mut backoff = Backoff::default();
        loop {
            let client = self.connector.connect().await;
            let connected_at = Instant::now();
            self.client.send_replace(Some(client.clone()));
            tokio::select! {
                biased;
                () = client.lost().cancelled() => {}
                never = renew(&client, &self.lease_state), if self.leased => match never {},
            }
            self.client.send_replace(None);
            warn!("lost the connection to ZooKeeper; reconnecting");
            if connected_at.elapsed() < SETTLED_AFTER {
                sleep(backoff.next_pause()).await;
            } else {
                backoff.reset();
            }
        }
    }
}
