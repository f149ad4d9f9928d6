//! What a server counts. `docs/metrics.md` is the catalogue.

use std::time::Duration;

use prometheus::{
    Histogram, IntCounter, IntCounterVec, IntGauge, Registry, TextEncoder, exponential_buckets,
    register_histogram_with_registry as histogram,
    register_int_counter_vec_with_registry as counters,
    register_int_counter_with_registry as counter, register_int_gauge_with_registry as gauge,
};
use zklb_wire::{Reason, Status};

const FAILURES: [(Status, &str); 5] = [
    (Status::Failed, "failed"),
    (Status::Panicked, "panicked"),
    (Status::BadRequest, "bad_request"),
    (Status::Overloaded, "overloaded"),
    (Status::Expired, "expired"),
];

/// Atomics all, so that no request takes a lock for them.
#[derive(Debug)]
pub(crate) struct Meters {
    registry: Registry,
    pub(crate) opened: IntCounter,
    refusals: IntCounterVec,
    pub(crate) offers: IntCounterVec,
    requests: Histogram,
    /// In the order of [`FAILURES`].
    failures: [IntCounter; FAILURES.len()],
    pub(crate) sessions: IntGauge,
    pub(crate) cap: IntGauge,
    pub(crate) weight: IntGauge,
    pub(crate) ready: IntGauge,
    pub(crate) draining: IntGauge,
    pub(crate) down: IntGauge,
    pub(crate) standby: IntGauge,
    pub(crate) zookeeper: Option<IntGauge>,
}

impl Meters {
    /// `service` is `None` for a server without ZooKeeper.
    #[expect(clippy::expect_used, reason = "only the names can be wrong, and they are constants")]
    pub(crate) fn new(service: Option<&str>) -> Self {
        Self::register(service).expect("valid names")
    }

    fn register(service: Option<&str>) -> prometheus::Result<Self> {
        let labels = service.map(|name| [("service".into(), name.into())].into());
        let all = Registry::new_custom(Some("zklb_server".into()), labels)?;
        let refusals = counters!("refusals_total", "Connections turned away.", &["reason"], all)?;
        // A series that first appears as 1 has no rate.
        for reason in Reason::ALL {
            refusals.with_label_values(&[reason.name()]);
        }
        let offers = counters!("offers_total", "Moves offered to sessions.", &["outcome"], all)?;
        for outcome in ["moved", "no_seat", "bound", "unanswered"] {
            offers.with_label_values(&[outcome]);
        }
        let failures =
            counters!("request_failures_total", "Requests that ended badly.", &["reason"], all)?;
        let seconds = exponential_buckets(25e-6, 4.0, 11)?;
        let zookeeper = |_| gauge!("zookeeper_connected", "Whether ZooKeeper is there.", all);
        Ok(Self {
            opened: counter!("sessions_opened_total", "Sessions admitted.", all)?,
            refusals,
            offers,
            requests: histogram!("request_duration_seconds", "Time in the handler.", seconds, all)?,
            failures: FAILURES.map(|(_, reason)| failures.with_label_values(&[reason])),
            sessions: gauge!("sessions", "Open sessions and seats.", all)?,
            cap: gauge!("max_sessions", "The cap on sessions.", all)?,
            weight: gauge!("weight", "Capacity relative to the other servers.", all)?,
            ready: gauge!("ready", "Whether clients can find the server and be admitted.", all)?,
            draining: gauge!("draining", "Whether the server is draining.", all)?,
            down: gauge!("down", "Whether its program fails the health check.", all)?,
            standby: gauge!("standby", "Whether the server waits to be elected.", all)?,
            zookeeper: service.map(zookeeper).transpose()?,
            registry: all,
        })
    }

    pub(crate) fn refused(&self, reason: Reason) {
        self.refusals.with_label_values(&[reason.name()]).inc();
    }

    pub(crate) fn handled(&self, status: Status, took: Duration) {
        self.requests.observe(took.as_secs_f64());
        self.ended(status);
    }

    pub(crate) fn ended(&self, status: Status) {
        if let Some(index) = FAILURES.iter().position(|(failure, _)| *failure == status) {
            self.failures[index].inc();
        }
    }

    pub(crate) fn encode(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}
