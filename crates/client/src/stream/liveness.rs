//! Cutting the streams of a server that is dead. A stream has no heartbeat, and would wait for it for ever.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use zklb_log::warn;
use zklb_registry::Address;
use zklb_wire::Reason;

use crate::metrics::Metric;
use crate::placement::Placer;
use crate::placement::claim::Claim;
use crate::placement::dial::Answer;

const CHECK_EVERY: Duration = Duration::from_secs(1);

/// Whether one server has been found dead. Each of its streams holds a clone.
#[derive(Debug, Default)]
pub(super) struct ServerLife {
    /// The same as `died`, for reads that take no lock.
    is_dead: AtomicBool,
    pub(super) died: CancellationToken,
}

impl ServerLife {
    pub(super) fn is_dead(&self) -> bool {
        self.is_dead.load(Ordering::Relaxed)
    }
}

#[derive(Default)]
pub(super) struct Liveness {
    in_use: Mutex<BTreeMap<Address, Arc<ServerLife>>>,
    pub(super) any_died: Notify,
}

impl Liveness {
    /// Checks in the background for as long as `placer` lives.
    pub(super) fn start(placer: &Arc<Placer>) -> Arc<Self> {
        let liveness = Arc::<Self>::default();
        placer.dialer.in_background(liveness.clone().run(Arc::downgrade(placer)));
        liveness
    }

    pub(super) fn of(&self, server: &Address) -> Arc<ServerLife> {
        self.in_use.lock().entry(server.clone()).or_default().clone()
    }

    /// A server is dead once it has left the directory and fails a direct check. Either sign alone may be the
    /// fault of ZooKeeper, or of a moment.
    async fn run(self: Arc<Self>, placer: Weak<Placer>) -> Option<()> {
        loop {
            sleep(CHECK_EVERY).await;
            self.in_use.lock().retain(|_, life| Arc::strong_count(life) > 1);
            let placer = placer.upgrade()?;
            let checks =
                claim_departed(&placer).into_iter().map(|claim| placer.dialer.ask_count(claim));
            for (server, _, answer) in join_all(checks).await {
                if let Some(cause) = cause_of_death(answer)
                    && let Some(life) = self.in_use.lock().remove(&server)
                {
                    let streams = Arc::strong_count(&life) - 1;
                    warn!(
                        "{server} has left the directory and fails a check ({cause}); closing its {streams} streams"
                    );
                    placer.metrics().record(Metric::Severed(streams));
                    life.is_dead.store(true, Ordering::Relaxed);
                    life.died.cancel();
                    self.any_died.notify_one();
                }
            }
        }
    }
}

fn claim_departed(placer: &Placer) -> Vec<Claim> {
    let discovery = placer.discovery();
    let mut roster = discovery.current();
    let departed = Vec::from_iter(roster.departed().cloned());
    departed.into_iter().map(|server| Claim::new(&discovery.roster, &mut roster, server)).collect()
}

fn cause_of_death(answer: Answer) -> Option<String> {
    match answer {
        Answer::Refused(Reason::Draining, _) => None,
        Answer::Refused(_, cause) | Answer::Failed(cause) => Some(cause),
        _ => None,
    }
}
