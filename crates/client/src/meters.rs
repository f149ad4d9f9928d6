//! What a client counts. `docs/metrics.md` is the catalogue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use prometheus::{
    Histogram, IntCounter, IntCounterVec, Registry, exponential_buckets,
    register_histogram_with_registry as histogram,
    register_int_counter_vec_with_registry as counters,
    register_int_counter_with_registry as counter,
};
use zklb_wire::Reason;

use crate::dial::Answer;
use crate::error::CallError;
use crate::events::Loss;

const CAUSES: [&str; 4] = ["broken", "silent", "dismissed", "tripped"];
const FAILURES: [&str; 12] = [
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
];
/// Each pair is for false and true.
const RETRIES: [&str; 2] = ["over_budget", "sent"];
const FALLBACKS: [&str; 2] = ["failed", "answered"];
const STREAMS: [&str; 2] = ["unplaced", "opened"];

pub(crate) struct Meters {
    pub(crate) registry: Registry,
    refusals: IntCounterVec,
    failed_dials: IntCounter,
    failovers: IntCounterVec,
    failover_seconds: Histogram,
    pub(crate) moves: IntCounter,
    retries: IntCounterVec,
    fallbacks: IntCounterVec,
    pub(crate) shared: IntCounter,
    streams: IntCounterVec,
    pub(crate) severed: IntCounter,
    requests: Arc<Requests>,
}

struct Requests {
    seconds: Histogram,
    failures: IntCounterVec,
}

/// A registry that puts the client's prefix and label on its metrics.
pub(crate) fn registry(service: &str) -> prometheus::Result<Registry> {
    let labels = (!service.is_empty()).then(|| [("service".into(), service.into())].into());
    Registry::new_custom(Some("zklb_client".into()), labels)
}

impl Meters {
    #[expect(clippy::expect_used, reason = "only the names can be wrong, and they are constants")]
    pub(crate) fn new(service: &str) -> Self {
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
        let requests = Requests {
            seconds: timings("request_duration_seconds", "Time until the reply.", 50e-6, 19)?,
            failures: by("reason", &FAILURES, "request_failures_total", "Requests with no reply.")?,
        };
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
            requests: Arc::new(requests),
            registry: all,
        })
    }

    pub(crate) fn dialled(&self, answer: &Answer) {
        let reason = match answer {
            Answer::Welcome(_) | Answer::Seat(_) => return,
            Answer::Failed(_) | Answer::Unable(_) => return self.failed_dials.inc(),
            Answer::AboveCeiling => Reason::AboveCeiling,
            Answer::Full => Reason::Full,
            Answer::Refused(reason, _) => *reason,
        };
        self.refusals.with_label_values(&[reason.name()]).inc();
    }

    pub(crate) fn resumed(&self, cause: &Loss, after: Duration) {
        let [broken, silent, dismissed, tripped] = CAUSES;
        let cause = match cause {
            Loss::Drained => return self.moves.inc(),
            Loss::Broken(_) => broken,
            Loss::Silent(_) => silent,
            Loss::Dismissed(_) => dismissed,
            Loss::Tripped => tripped,
        };
        self.failovers.with_label_values(&[cause]).inc();
        self.failover_seconds.observe(after.as_secs_f64());
    }

    pub(crate) fn retried(&self, within_budget: bool) {
        self.retries.with_label_values(&[RETRIES[usize::from(within_budget)]]).inc();
    }

    pub(crate) fn fell_back(&self, answered: bool) {
        self.fallbacks.with_label_values(&[FALLBACKS[usize::from(answered)]]).inc();
    }

    pub(crate) fn streamed(&self, opened: bool) {
        self.streams.with_label_values(&[STREAMS[usize::from(opened)]]).inc();
    }

    pub(crate) fn stopwatch(&self) -> Stopwatch {
        Stopwatch { requests: self.requests.clone(), began: Instant::now() }
    }
}

/// Times one request.
pub(crate) struct Stopwatch {
    requests: Arc<Requests>,
    began: Instant,
}

impl Stopwatch {
    pub(crate) fn stop(self, error: Option<&CallError>) {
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
        ] = FAILURES;
        let reason = match error {
            None => return self.requests.seconds.observe(self.began.elapsed().as_secs_f64()),
            Some(CallError::Failed(_)) => failed,
            Some(CallError::BadRequest(_)) => bad_request,
            Some(CallError::Panicked) => panicked,
            Some(CallError::Interrupted) => interrupted,
            Some(CallError::TimedOut) => timed_out,
            Some(CallError::Expired) => expired,
            Some(CallError::Overloaded) => overloaded,
            Some(CallError::Rejected) => rejected,
            Some(CallError::ShortCircuited) => short_circuited,
            Some(CallError::Closed) => closed,
            Some(CallError::Unavailable(_)) => unavailable,
            Some(CallError::TooLarge { .. }) => too_large,
        };
        self.requests.failures.with_label_values(&[reason]).inc();
    }
}
