//! What a server counts. `docs/reference/metrics.md` is the catalogue.
#![cfg_attr(not(feature = "metrics"), allow(dead_code))]

#[cfg(feature = "metrics")]
pub(crate) mod series;

use std::sync::OnceLock;
use std::time::Duration;

use zklb_log::access::Volume;
use zklb_wire::{Reason, Status};

#[cfg(feature = "metrics")]
use self::series::Series;

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Opened,
    Refused(Reason),
    Offered(OfferOutcome),
    Passed(Volume),
    /// A request was answered. If it ran, this has its time in the handler.
    Answered(Status, Option<Duration>),
    /// A handler gave a request up after this time, because nobody waited for the reply.
    Cancelled(Option<Duration>),
}

#[derive(Clone, Copy)]
pub(crate) enum OfferOutcome {
    Moved,
    NoSeat,
    Bound,
    Unanswered,
}

/// Counts nothing until the application has asked for a monitor.
#[derive(Debug, Default)]
pub(crate) struct Metrics(OnceLock<Series>);

impl Metrics {
    /// `service` is `None` for a server without ZooKeeper.
    #[cfg(feature = "metrics")]
    pub(crate) fn enable(&self, service: Option<&str>) -> &Series {
        self.0.get_or_init(|| Series::new(service))
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.0.get().is_some()
    }

    pub(crate) fn record(&self, event: Event) {
        self.0.get().inspect(|series| series.record(event));
    }
}

#[cfg(not(feature = "metrics"))]
#[derive(Debug)]
enum Series {}

#[cfg(not(feature = "metrics"))]
impl Series {
    fn record(&self, _: Event) {}
}
