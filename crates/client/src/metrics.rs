//! What a client counts. `docs/reference/metrics.md` is the catalogue.
#![cfg_attr(not(feature = "metrics"), allow(dead_code))]

#[cfg(feature = "metrics")]
pub(crate) mod series;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::Instant;
use zklb_log::access::Volume;
use zklb_wire::{Frame, Reason};

#[cfg(feature = "metrics")]
use self::series::Series;
use crate::error::{CallError, Loss};

/// An event that changes a client's metrics.
#[derive(Clone, Copy)]
pub(crate) enum Metric<'a> {
    Refused(Reason),
    DialFailed,
    /// A session has a server again, this long after it lost one.
    Resumed(&'a Loss, Duration),
    Moved,
    Replied(Duration),
    CallFailed(&'a CallError),
    Retry {
        within_budget: bool,
    },
    Fallback {
        answered: bool,
    },
    /// A scope has answered a call with the reply to an identical one.
    SharedReply,
    /// Bytes of the application's have been sent or received.
    Passed(Volume),
    Stream {
        opened: bool,
    },
    /// This many streams were cut from a dead server.
    Severed(usize),
}

/// Counts nothing until the application has asked for a monitor.
#[derive(Default)]
pub(crate) struct Metrics(OnceLock<Series>);

impl Metrics {
    #[cfg(feature = "metrics")]
    pub(crate) fn enable(&self, service: &str) -> &Series {
        self.0.get_or_init(|| Series::new(service))
    }

    pub(crate) fn record(&self, metric: Metric<'_>) {
        self.0.get().inspect(|series| series.record(metric));
    }

    pub(crate) fn count_sent(&self, frame: &Frame) {
        if let Frame::Request { payload, .. } = frame {
            self.record(Metric::Passed(Volume::incoming(payload.len())));
        }
    }

    pub(crate) fn count_received(&self, frame: &Frame) {
        if let Some(payload) = frame.server_payload() {
            self.record(Metric::Passed(Volume::outgoing(payload.len())));
        }
    }

    pub(crate) fn stopwatch(self: &Arc<Self>) -> Option<Stopwatch> {
        self.0.get().map(|_| Stopwatch { metrics: self.clone(), began: Instant::now() })
    }
}

/// Times one request.
pub(crate) struct Stopwatch {
    metrics: Arc<Metrics>,
    began: Instant,
}

impl Stopwatch {
    pub(crate) fn stop(self, error: Option<&CallError>) {
        self.metrics.record(
            error.map_or_else(|| Metric::Replied(self.began.elapsed()), Metric::CallFailed),
        );
    }
}

#[cfg(not(feature = "metrics"))]
enum Series {}

#[cfg(not(feature = "metrics"))]
impl Series {
    fn record(&self, _: Metric<'_>) {}
}
