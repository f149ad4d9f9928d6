//! The bytes a second that a server publishes. The figure is rough, so that it seldom costs ZooKeeper a write.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use zklb_log::access::Volume;

/// How often a server measures its traffic. It updates the figure in its record no more often than this.
pub const TRAFFIC_PERIOD: Duration = Duration::from_secs(5);
/// A rate under this, such as that of an idle fleet's pings, is published as 0.
const FLOOR: u64 = 1024;
/// A published rate is kept until the true one differs from it by more than this fraction.
const TOLERANCE: f64 = 0.25;

#[derive(Debug)]
pub(crate) struct Traffic {
    /// The bytes since the last review.
    bytes: AtomicU64,
    reviewed_at: Mutex<Instant>,
}

impl Traffic {
    pub(super) fn new(now: Instant) -> Self {
        Self { bytes: 0.into(), reviewed_at: now.into() }
    }

    pub(super) fn add(&self, volume: Volume) {
        self.bytes.fetch_add(volume.total(), Ordering::Relaxed);
    }

    /// The rate to publish in place of `published`, going by the bytes since the last review.
    pub(crate) fn review(&self, published: u64, now: Instant) -> u64 {
        let elapsed = now - std::mem::replace(&mut *self.reviewed_at.lock(), now);
        let rate = self.bytes.swap(0, Ordering::Relaxed) as f64 / elapsed.as_secs_f64();
        match rate as u64 {
            rate if rate.abs_diff(published) as f64 <= published as f64 * TOLERANCE => published,
            ..FLOOR => 0,
            rate => rate,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_change_is_published_and_a_trickle_is_none() {
        let mut now = Instant::now();
        let traffic = Traffic::new(now);
        let mut published = 0;
        let rates = [0, 900, 30, 8000, 9900, 6100, 5000, 1100, 1000, 1100, 700, 1000, 0];
        let figures = rates.map(|rate| {
            traffic.add(Volume::incoming(rate * TRAFFIC_PERIOD.as_secs() as usize));
            now += TRAFFIC_PERIOD;
            published = traffic.review(published, now);
            published
        });
        assert_eq!(figures, [0, 0, 0, 8000, 8000, 8000, 5000, 1100, 1100, 1100, 0, 0, 0]);
    }
}
