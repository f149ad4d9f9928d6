//! How often the dashboard reads ZooKeeper. A larger fleet is read less often, so that the cost to ZooKeeper stops
//! growing. The period is between 250 ms and 10 s.

use std::time::Duration;

use crate::survey::ServiceStatus;

/// What each server adds to the period. It is small, because one request reads many records.
const PER_SERVER: Duration = Duration::from_micros(500);
/// What each service adds to the period. A service takes several requests, even if it has no server.
const PER_SERVICE: Duration = Duration::from_millis(5);
const MIN_PERIOD: Duration = Duration::from_millis(250);
const MAX_PERIOD: Duration = Duration::from_secs(10);
/// The least time for which a stopping server is listed as draining. It stays listed for 500 ms, and can take 50 ms to
/// publish that it drains. With a longer period, a server that vanishes is called gone and not lost.
const SHORTEST_DRAIN: Duration = Duration::from_millis(450);
const MIN_FRESH: Duration = Duration::from_secs(2);

/// The period that the fleet's size calls for, before it is clamped.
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

    /// The pause before the next read. It is at least half the period, so that a slow ZooKeeper is not read without a
    /// break.
    pub(super) fn pause_after(self, read_took: Duration) -> Duration {
        self.period().saturating_sub(read_took).max(self.period() / 2)
    }

    /// For how long the result of a read is trusted.
    pub(super) fn fresh_for(self) -> Duration {
        MIN_FRESH.max(self.period() * 4)
    }

    /// Whether a server that stops in good order is seen to drain before its record goes.
    pub(super) fn sees_every_drain(self) -> bool {
        self.period() <= SHORTEST_DRAIN
    }
}
