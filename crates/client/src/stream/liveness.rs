//! Finding out whether the streams of a server that has left the directory are dead. A stream has no heartbeat,
//! and would wait for ever. The streams of an observed program that is down are also reset here, if its record says so.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use zklb_log::{plural, warn};
use zklb_net::{KeepaliveTrigger, SharedKeepaliveTrigger};
use zklb_registry::Address;

use crate::metrics::Metric;
use crate::placement::Placer;
use crate::placement::claim::Claim;
use crate::placement::dial::{Answer, Failure};

const CHECK_EVERY: Duration = Duration::from_secs(1);

/// What is known of one server's streams. Each of them holds a clone.
#[derive(Debug, Default)]
pub(super) struct ServerStatus {
    is_dead: AtomicBool,
    pub(super) keepalive_trigger: SharedKeepaliveTrigger,
    /// Whether any stream has had bytes since the last check ended.
    has_had_input: AtomicBool,
    /// Cancelled and replaced when the server dies or the keepalive trigger changes.
    news: Mutex<CancellationToken>,
}

impl ServerStatus {
    pub(super) fn is_dead(&self) -> bool {
        self.is_dead.load(Ordering::Relaxed)
    }

    pub(super) fn note_input(&self) {
        // Streams on several threads share this, and only reading it is cheap.
        if !self.has_had_input.load(Ordering::Relaxed) {
            self.has_had_input.store(true, Ordering::Relaxed);
        }
    }

    /// Polling a token takes its lock, so each caller gets a token of its own.
    pub(super) fn next_news(&self) -> WaitForCancellationFutureOwned {
        self.news.lock().child_token().cancelled_owned()
    }
}

/// What a check shows of a server's open streams.
enum Finding {
    /// The process behind them does not run, though its kernel would keep them for ever.
    Frozen(String),
    KeepaliveTrigger(KeepaliveTrigger),
}

impl From<Answer> for Finding {
    fn from(answer: Answer) -> Self {
        match answer {
            Answer::Failed(Failure::Frozen, cause) => Self::Frozen(cause),
            Answer::Failed(Failure::Connect(keepalive_trigger), _) => {
                Self::KeepaliveTrigger(keepalive_trigger)
            }
            Answer::Refused(..) | Answer::Failed(Failure::Handshake, _) | Answer::Unable(_) => {
                Self::KeepaliveTrigger(KeepaliveTrigger::Unavailable)
            }
            _ => Self::KeepaliveTrigger(KeepaliveTrigger::None),
        }
    }
}

#[derive(Default)]
pub(super) struct Liveness {
    in_use: Mutex<BTreeMap<Address, Arc<ServerStatus>>>,
    /// Tells a relay that the guard of some stream has news for it.
    pub(super) any_news: Notify,
}

impl Liveness {
    /// Checks in the background for as long as `placer` lives.
    pub(super) fn start(placer: &Arc<Placer>) -> Arc<Self> {
        let liveness = Arc::<Self>::default();
        placer.dialer.in_background(liveness.clone().run(Arc::downgrade(placer)));
        placer.dialer.in_background(liveness.clone().follow_outages(Arc::downgrade(placer)));
        liveness
    }

    pub(super) fn of(&self, server: &Address) -> Arc<ServerStatus> {
        self.in_use.lock().entry(server.clone()).or_default().clone()
    }

    /// An observer is not on the data path, and leaves it to its listeners to close the streams of its program.
    async fn follow_outages(self: Arc<Self>, placer: Weak<Placer>) -> Option<()> {
        let mut changes = placer.upgrade()?.discovery().source().list_changes();
        loop {
            changes.next().await;
            let placer = placer.upgrade()?;
            for server in placer.discovery().closed_servers() {
                let Some(status) = self.in_use.lock().remove(&server) else { continue };
                let streams = Arc::strong_count(&status) - 1;
                if streams > 0 {
                    warn!(
                        "{server} is down; closing its {}, as its observer asks",
                        plural(streams, "stream")
                    );
                    placer.metrics().record(Metric::Severed(streams));
                    status.is_dead.store(true, Ordering::Relaxed);
                    self.announce(&status);
                }
            }
        }
    }

    fn announce(&self, status: &ServerStatus) {
        mem::take(&mut *status.news.lock()).cancel();
        self.any_news.notify_one();
    }

    /// A server's streams are cut only if it has left the directory and also fails a check. The first alone may be
    /// ZooKeeper's fault, and the second alone a passing one.
    async fn run(self: Arc<Self>, placer: Weak<Placer>) -> Option<()> {
        loop {
            sleep(CHECK_EVERY).await;
            let placer = placer.upgrade()?;
            let checks =
                claim_departed(&placer).into_iter().map(|claim| placer.dialer.ask_count(claim));
            let findings = join_all(checks).await.into_iter();
            let mut findings =
                BTreeMap::from_iter(findings.map(|(server, _, answer)| (server, answer.into())));
            self.in_use.lock().retain(|server, status| {
                let finding = findings
                    .remove(server)
                    .unwrap_or(Finding::KeepaliveTrigger(KeepaliveTrigger::None));
                if take_in(finding, server, status, &placer) {
                    self.announce(status);
                }
                Arc::strong_count(status) > 1 && !status.is_dead()
            });
        }
    }
}

/// Applies `finding` to `server`, and returns whether its streams must be woken.
fn take_in(
    finding: Finding,
    server: &Address,
    status: &Arc<ServerStatus>,
    placer: &Placer,
) -> bool {
    let has_had_input = status.has_had_input.swap(false, Ordering::Relaxed);
    let streams = Arc::strong_count(status) - 1;
    match finding {
        Finding::Frozen(cause) if !has_had_input => {
            warn!(
                "{server} has left the directory and fails a check ({cause}); closing its {}",
                plural(streams, "stream")
            );
            placer.metrics().record(Metric::Severed(streams));
            status.is_dead.store(true, Ordering::Relaxed);
            true
        }
        Finding::KeepaliveTrigger(keepalive_trigger)
            if status.keepalive_trigger.set(keepalive_trigger) =>
        {
            if keepalive_trigger == KeepaliveTrigger::Silent {
                warn!(
                    "{server} has left the directory and answers no dial; probing its {}",
                    plural(streams, "stream")
                );
            }
            true
        }
        _ => false,
    }
}

fn claim_departed(placer: &Placer) -> Vec<Claim> {
    let discovery = placer.discovery();
    let mut roster = discovery.current();
    let departed = Vec::from_iter(roster.departed().cloned());
    departed.into_iter().map(|server| Claim::new(&discovery.roster, &mut roster, server)).collect()
}
