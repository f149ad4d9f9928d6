//! How often the dashboard reads. A larger fleet is read less often, so that the cost to ZooKeeper stops growing.

use std::time::Duration;

use crate::survey::ServiceStatus;

/// What a server adds to the period. Records are read many to a request.
const PER_SERVER: Duration = Duration::from_micros(500);
/// What a service adds. Each takes several requests, even if it has no server.
const PER_SERVICE: Duration = Duration::from_millis(5);
const MIN_PERIOD: Duration = Duration::from_millis(250);
const MAX_PERIOD: Duration = Duration::from_secs(10);
/// A server that stops stays listed for 500 ms, and can take 50 ms to publish that it drains.
const SHORTEST_DRAIN: Duration = Duration::from_millis(450);
const MIN_FRESH: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pace(Duration);

impl Pace {
    pub(super) fn for_fleet(services: &[ServiceStatus]) -> Self {
        let cost =
            |service: &ServiceStatus| PER_SERVICE + PER_SERVER * service.servers.len() as u32;
        Self(services.iter().map(cost).sum())
    }

    /// The time from the start of one read to that of the next.
    pub(super) fn period(self) -> Duration {
        self.0.clamp(MIN_PERIOD, MAX_PERIOD)
    }

    /// A ZooKeeper that is slow gets a rest too.
    pub(super) fn pause_after(self, read_took: Duration) -> Duration {
        self.period().saturating_sub(read_took).max(self.period() / 2)
    }

    pub(super) fn fresh_for(self) -> Duration {
        MIN_FRESH.max(self.period() * 4)
    }

    /// Whether a server that stops in good order is seen to drain before its record goes.
    pub(super) fn sees_every_drain(self) -> bool {
        self.period() <= SHORTEST_DRAIN
    }
}
