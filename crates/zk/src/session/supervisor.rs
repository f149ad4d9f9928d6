//! The task behind a [`ZooKeeper`](crate::ZooKeeper): connect, publish the connection while it lasts, start over.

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
use crate::lease::ledger::Ledger;
use crate::lease::{notice_suspensions, renew};
use crate::session::connector::Connector;

/// After connections that break sooner than this, the next one waits.
const SETTLED_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Supervisor {
    leased: bool,
    pub(crate) connector: Connector,
    pub(crate) client: watch::Sender<Option<Client>>,
    pub(crate) ledger: watch::Sender<Ledger>,
}

impl Supervisor {
    pub(crate) fn new(config: Arc<Config>, leased: bool) -> Self {
        let ledger = watch::Sender::default();
        let connector = Connector::new(config, leased, ledger.clone());
        Self { leased, connector, client: watch::Sender::default(), ledger }
    }

    pub(crate) async fn run(mut self, stop: CancellationToken) {
        let ledger = self.ledger.clone();
        let leased = self.leased;
        // The lease ends before any client is dropped, which would take the session's nodes with it.
        let stopped = stop.cancelled().map(|()| ledger.send_modify(Ledger::revoke));
        tokio::select! {
            biased;
            () = stopped => {}
            never = self.stay_connected() => match never {},
            never = notice_suspensions(&ledger), if leased => match never {},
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
                never = renew(&client, &self.ledger), if self.leased => match never {},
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
