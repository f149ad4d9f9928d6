//! A server's metrics as Prometheus series.

use prometheus::{
    GaugeVec, Histogram, IntCounter, IntCounterVec, IntGauge, Registry, exponential_buckets,
    register_gauge_vec_with_registry as gauges, register_histogram_with_registry as histogram,
    register_int_counter_vec_with_registry as counters,
    register_int_counter_with_registry as counter, register_int_gauge_with_registry as gauge,
};
use zklb_wire::{Reason, Status};

use super::Event;
use super::OfferOutcome::{self, Bound, Moved, NoSeat, Unanswered};

const FAILURES: [(Status, &str); 5] = [
    (Status::Failed, "failed"),
    (Status::Panicked, "panicked"),
    (Status::BadRequest, "bad_request"),
    (Status::Overloaded, "overloaded"),
    (Status::Expired, "expired"),
];

/// The series that a request touches are atomics, so it takes no lock for them.
#[derive(Debug)]
pub(crate) struct Series {
    pub(crate) registry: Registry,
    opened: IntCounter,
    refusals: IntCounterVec,
    offers: IntCounterVec,
    bytes_in: IntCounter,
    bytes_out: IntCounter,
    requests: Histogram,
    /// In the order of [`FAILURES`].
    failures: [IntCounter; FAILURES.len()],
    cancelled: IntCounter,
    pub(crate) sessions: IntGauge,
    pub(crate) work: GaugeVec,
    pub(crate) cap: IntGauge,
    pub(crate) weight: IntGauge,
    pub(crate) buffered: IntGauge,
    pub(crate) ready: IntGauge,
    pub(crate) draining: IntGauge,
    pub(crate) down: IntGauge,
    pub(crate) standby: IntGauge,
    pub(crate) zookeeper: Option<IntGauge>,
}

impl Series {
    #[expect(clippy::expect_used, reason = "only the names can be wrong, and they are constants")]
    pub(super) fn new(service: Option<&str>) -> Self {
        Self::register(service).expect("valid names")
    }

    fn register(service: Option<&str>) -> prometheus::Result<Self> {
        let labels = service.map(|name| [("service".into(), name.into())].into());
        let all = Registry::new_custom(Some("zklb_server".into()), labels)?;
        let refusals = counters!("refusals_total", "Connections turned away.", &["reason"], all)?;
        // Each series starts at 0, because Prometheus computes no rate for one that first appears as 1.
        for reason in Reason::ALL {
            refusals.with_label_values(&[reason.name()]);
        }
        let offers = counters!("offers_total", "Moves offered to sessions.", &["outcome"], all)?;
        for outcome in [Moved, NoSeat, Bound, Unanswered].map(label) {
            offers.with_label_values(&[outcome]);
        }
        let failures =
            counters!("request_failures_total", "Requests that ended badly.", &["reason"], all)?;
        let bytes =
            counters!("bytes_total", "Bytes from clients and to them.", &["direction"], all)?;
        let seconds = exponential_buckets(25e-6, 4.0, 11)?;
        let zookeeper = |_| gauge!("zookeeper_connected", "Whether ZooKeeper is there.", all);
        Ok(Self {
            opened: counter!("sessions_opened_total", "Sessions admitted.", all)?,
            refusals,
            offers,
            bytes_in: bytes.with_label_values(&["in"]),
            bytes_out: bytes.with_label_values(&["out"]),
            requests: histogram!("request_duration_seconds", "Time in the handler.", seconds, all)?,
            failures: FAILURES.map(|(_, reason)| failures.with_label_values(&[reason])),
            cancelled: failures.with_label_values(&["cancelled"]),
            sessions: gauge!("sessions", "Open sessions and seats.", all)?,
            work: gauges!("work", "Its recent work, if it is balanced by that.", &["unit"], all)?,
            cap: gauge!("max_sessions", "The cap on sessions.", all)?,
            weight: gauge!("weight", "Capacity relative to the other servers.", all)?,
            buffered: gauge!("buffered_bytes", "What counts against the limit on buffers.", all)?,
            ready: gauge!("ready", "Whether clients can find the server and be admitted.", all)?,
            draining: gauge!("draining", "Whether the server is draining.", all)?,
            down: gauge!("down", "Whether its program fails the health check.", all)?,
            standby: gauge!("standby", "Whether the server waits to be elected.", all)?,
            zookeeper: service.map(zookeeper).transpose()?,
            registry: all,
        })
    }

    pub(super) fn record(&self, event: Event) {
        match event {
            Event::Opened => self.opened.inc(),
            Event::Refused(reason) => self.refusals.with_label_values(&[reason.name()]).inc(),
            Event::Offered(outcome) => self.offers.with_label_values(&[label(outcome)]).inc(),
            Event::Passed(volume) => {
                self.bytes_in.inc_by(volume.bytes_in);
                self.bytes_out.inc_by(volume.bytes_out);
            }
            Event::Answered(status, took) => {
                took.inspect(|took| self.requests.observe(took.as_secs_f64()));
                if let Some(index) = FAILURES.iter().position(|(failure, _)| *failure == status) {
                    self.failures[index].inc();
                }
            }
            Event::Cancelled(took) => {
                took.inspect(|took| self.requests.observe(took.as_secs_f64()));
                self.cancelled.inc();
            }
        }
    }
}

fn label(outcome: OfferOutcome) -> &'static str {
    match outcome {
        Moved => "moved",
        NoSeat => "no_seat",
        Bound => "bound",
        Unanswered => "unanswered",
    }
}
