//! A client's counters as Prometheus series.

use prometheus::{
    Histogram, IntCounter, IntCounterVec, Registry, exponential_buckets,
    register_histogram_with_registry as histogram,
    register_int_counter_vec_with_registry as counters,
    register_int_counter_with_registry as counter,
};
use zklb_wire::Reason;

use super::Metric;
use crate::error::{CallError, Loss};

const CAUSES: [&str; 4] = ["broken", "silent", "dismissed", "tripped"];
const FAILURES: [&str; 13] = [
    "failed",
    "bad_request",
    "panicked",
    "interrupted",
    "timed_out",
    "expired",
    "overloaded",
    "rejected",
    "short_circuited",
    "closed",
    "unavailable",
    "too_large",
    "denied",
];
/// In each of these pairs, the first label is for an outcome of `false`, and the second for `true`.
const RETRIES: [&str; 2] = ["over_budget", "sent"];
const FALLBACKS: [&str; 2] = ["failed", "answered"];
const STREAMS: [&str; 2] = ["unplaced", "opened"];

pub(crate) struct Series {
    pub(crate) registry: Registry,
    refusals: IntCounterVec,
    failed_dials: IntCounter,
    failovers: IntCounterVec,
    failover_seconds: Histogram,
    moves: IntCounter,
    retries: IntCounterVec,
    fallbacks: IntCounterVec,
    shared: IntCounter,
    streams: IntCounterVec,
    severed: IntCounter,
    bytes_in: IntCounter,
    bytes_out: IntCounter,
    request_seconds: Histogram,
    request_failures: IntCounterVec,
}

/// A registry that puts the client's prefix and label on its metrics.
pub(crate) fn registry(service: &str) -> prometheus::Result<Registry> {
    let labels = (!service.is_empty()).then(|| [("service".into(), service.into())].into());
    Registry::new_custom(Some("zklb_client".into()), labels)
}

impl Series {
    #[expect(clippy::expect_used, reason = "only the names can be wrong, and they are constants")]
    pub(super) fn new(service: &str) -> Self {
        Self::register(service).expect("valid names")
    }

    fn register(service: &str) -> prometheus::Result<Self> {
        let all = registry(service)?;
        // Each series starts at 0, because one that first appears as 1 has no rate.
        let by = |label, values: &[&str], name, help| {
            let counters = counters!(name, help, &[label], all)?;
            values.iter().for_each(|value| drop(counters.with_label_values(&[value])));
            Ok::<_, prometheus::Error>(counters)
        };
        let timings = |name, help, least, count| {
            histogram!(name, help, exponential_buckets(least, 2.0, count)?, all)
        };
        let reasons = Vec::from_iter(Reason::ALL.iter().map(|reason| reason.name()));
        let bytes = by("direction", &[], "bytes_total", "Bytes from the application and to it.")?;
        Ok(Self {
            refusals: by("reason", &reasons, "refusals_total", "Hellos that a server refused.")?,
            failed_dials: counter!("dial_failures_total", "Hellos that got no answer.", all)?,
            failovers: by("cause", &CAUSES, "failovers_total", "Sessions resumed after a loss.")?,
            failover_seconds: timings("failover_duration_seconds", "Time to resume.", 2e-3, 15)?,
            moves: counter!("moves_total", "Sessions that changed servers by plan.", all)?,
            retries: by("outcome", &RETRIES, "retries_total", "Failed requests due another try.")?,
            fallbacks: by("outcome", &FALLBACKS, "fallbacks_total", "Fallbacks that ran.")?,
            shared: counter!("shared_replies_total", "Calls that a scope spared.", all)?,
            streams: by("outcome", &STREAMS, "streams_total", "Plain connections accepted.")?,
            severed: counter!("streams_severed_total", "Streams cut from a dead server.", all)?,
            bytes_in: bytes.with_label_values(&["in"]),
            bytes_out: bytes.with_label_values(&["out"]),
            request_seconds: timings(
                "request_duration_seconds",
                "Time until the reply.",
                50e-6,
                19,
            )?,
            request_failures: by(
                "reason",
                &FAILURES,
                "request_failures_total",
                "Requests with no reply.",
            )?,
            registry: all,
        })
    }

    pub(super) fn record(&self, metric: Metric<'_>) {
        let count = |series: &IntCounterVec, label: &str| series.with_label_values(&[label]).inc();
        match metric {
            Metric::Refused(reason) => count(&self.refusals, reason.name()),
            Metric::DialFailed => self.failed_dials.inc(),
            Metric::Resumed(loss, after) => match cause(loss) {
                Some(cause) => {
                    count(&self.failovers, cause);
                    self.failover_seconds.observe(after.as_secs_f64());
                }
                None => self.moves.inc(),
            },
            Metric::Moved => self.moves.inc(),
            Metric::Replied(took) => self.request_seconds.observe(took.as_secs_f64()),
            Metric::CallFailed(error) => count(&self.request_failures, reason(error)),
            Metric::Retry { within_budget } => {
                count(&self.retries, RETRIES[usize::from(within_budget)])
            }
            Metric::Fallback { answered } => {
                count(&self.fallbacks, FALLBACKS[usize::from(answered)])
            }
            Metric::Passed(volume) => {
                self.bytes_in.inc_by(volume.bytes_in);
                self.bytes_out.inc_by(volume.bytes_out);
            }
            Metric::SharedReply => self.shared.inc(),
            Metric::Stream { opened } => count(&self.streams, STREAMS[usize::from(opened)]),
            Metric::Severed(streams) => self.severed.inc_by(streams as u64),
        }
    }
}

/// The label of a failover. It is `None` for a goodbye in a drain, which counts as a move.
fn cause(loss: &Loss) -> Option<&'static str> {
    let [broken, silent, dismissed, tripped] = CAUSES;
    Some(match loss {
        Loss::Drained => return None,
        Loss::Broken(_) => broken,
        Loss::Silent(_) => silent,
        Loss::Dismissed(_) => dismissed,
        Loss::Tripped => tripped,
    })
}

fn reason(error: &CallError) -> &'static str {
    let [
        failed,
        bad_request,
        panicked,
        interrupted,
        timed_out,
        expired,
        overloaded,
        rejected,
        short_circuited,
        closed,
        unavailable,
        too_large,
        denied,
    ] = FAILURES;
    match error {
        CallError::Failed(_) | CallError::BadReply(_) => failed,
        CallError::BadRequest(_) | CallError::Unencodable(_) | CallError::Unsupported(_) => {
            bad_request
        }
        CallError::Panicked => panicked,
        CallError::Interrupted => interrupted,
        CallError::TimedOut => timed_out,
        CallError::Expired => expired,
        CallError::Overloaded => overloaded,
        CallError::Rejected => rejected,
        CallError::ShortCircuited => short_circuited,
        CallError::Closed | CallError::ClosedByServer(_) => closed,
        CallError::Unavailable(_) => unavailable,
        CallError::TooLarge { .. } => too_large,
        CallError::Denied(_) => denied,
    }
}
