//! Starting dials: those of a search, and probes that no session waits for.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;
use zklb_balance::Patience;
use zklb_registry::Address;
use zklb_tls::ClientTls;
use zklb_wire::{Ask, Hello, SessionId};
use zklb_zk::sys::spawn_in;

use super::claim::Claim;
use super::dial::{Answer, dial};
use crate::builder::Builder;
use crate::discovery::Discovery;
use crate::discovery::filter::Mode;
use crate::discovery::roster::Locked;
use crate::metrics::Metrics;

const PROBES_PER_SEARCH: usize = 3;
/// For a hello that opens no session.
pub(super) const NO_SESSION: SessionId = SessionId::from_bytes([0; 16]);

/// Ends with the server, the time that it took, and its answer.
pub(crate) type Dial = BoxFuture<'static, (Address, Duration, Answer)>;

pub(crate) struct Dialer {
    pub(crate) discovery: Discovery,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) patience: Mutex<Patience>,
    tls: Option<ClientTls>,
    started: Instant,
    /// Tasks that end with the client. The answers to dials among them still teach the roster.
    background: Mutex<JoinSet<()>>,
}

impl Dialer {
    pub(super) fn new(settings: Builder, mode: Mode) -> Self {
        Self {
            tls: settings.tls.clone(),
            discovery: Discovery::new(settings, mode),
            metrics: Arc::default(),
            patience: Mutex::default(),
            started: Instant::now(),
            background: Mutex::default(),
        }
    }

    /// Waits briefly for recent counters, and sends the probes that are due.
    pub(super) async fn catch_up(&self) {
        self.discovery.source().refresh().await;
        self.probe(self.discovery.current());
    }

    /// Asks a few of the servers that are avoided, or whose counts are stale.
    pub(crate) fn probe(&self, mut roster: Locked<'_>) {
        let now = Instant::now().into();
        let claim = || {
            roster
                .next_probe(now)
                .map(|server| Claim::new(&self.discovery.roster, &mut roster, server))
        };
        let claims: Vec<_> = std::iter::from_fn(claim).take(PROBES_PER_SEARCH).collect();
        drop(roster);
        for claim in claims {
            self.in_background(self.ask_count(claim));
        }
    }

    pub(crate) fn ask_count(&self, claim: Claim) -> Dial {
        self.dial(claim, self.hello(NO_SESSION, Ask::COUNT))
    }

    pub(super) fn hello(&self, session: SessionId, ask: Ask) -> Hello {
        let heartbeat = self.discovery.settings(|it| it.values.heartbeat);
        let (service, zone) =
            (self.discovery.service().into(), self.discovery.zone.clone().unwrap_or_default());
        Hello { session, heartbeat, ask, service, zone, state: Bytes::new(), stream: None }
    }

    pub(super) fn dial(&self, claim: Claim, hello: Hello) -> Dial {
        let (server, is_probe, began) =
            (claim.server.clone(), hello.ask == Ask::COUNT, Instant::now());
        let (metrics, tls, epoch) = (self.metrics.clone(), self.tls.clone(), self.started);
        Box::pin(async move {
            let answer = dial(claim, hello, tls.as_ref(), epoch).await;
            if let Some(metric) = answer.metric().filter(|_| !is_probe) {
                metrics.record(metric);
            }
            (server, began.elapsed(), answer)
        })
    }

    pub(crate) fn in_background(&self, task: impl Future + Send + 'static) {
        let mut background = self.background.lock();
        while background.try_join_next().is_some() {}
        spawn_in(&mut background, task.map(drop));
    }
}
