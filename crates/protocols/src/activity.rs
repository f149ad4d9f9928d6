//! What the task that chooses connections to move can see of each one.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_utils::atomic::AtomicCell;

use crate::{Meter, Rates, Readiness, Requests, Urgency, WorkUnit};

/// How a connection is being used. The holder of its sockets writes this for every read and write.
#[derive(Debug)]
pub struct Activity {
    opened_at: Instant,
    /// The microseconds from `opened_at` until bytes last passed.
    active_after: AtomicU64,
    readiness: AtomicCell<Readiness>,
    unit: WorkUnit,
    meter: Mutex<Meter>,
}

impl Activity {
    /// The activity of a connection that opens `now`, and whose work is measured in `unit`.
    pub fn new(readiness: Readiness, unit: WorkUnit, now: Instant) -> Self {
        let meter = Mutex::default();
        Self { opened_at: now, active_after: 0.into(), readiness: readiness.into(), unit, meter }
    }

    /// What its work counts.
    pub fn unit(&self) -> WorkUnit {
        self.unit
    }

    /// Counts `bytes` as work, unless that is measured otherwise. Only then does it ask for the time.
    pub fn count_bytes(&self, bytes: u64, now: impl FnOnce() -> Instant) {
        if self.unit == WorkUnit::Bytes && bytes > 0 {
            self.meter().add(bytes as f64, self.age(now()));
        }
    }

    /// Counts `requests` as work.
    pub fn count_requests(&self, requests: Requests, now: Instant) {
        if requests != Requests::default() {
            self.meter().add_requests(requests, self.age(now));
        }
    }

    /// Its work of late.
    pub fn work(&self, now: Instant) -> Rates {
        self.meter().rates(self.age(now))
    }

    fn meter(&self) -> MutexGuard<'_, Meter> {
        self.meter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes that bytes have passed, in either direction.
    pub fn note_bytes(&self, at: Instant) {
        self.active_after.store((at - self.opened_at).as_micros() as u64, Ordering::Relaxed);
    }

    /// What has last been [reported](Self::set_readiness).
    pub fn readiness(&self) -> Readiness {
        self.readiness.load()
    }

    /// Reports what a move would cost now.
    pub fn set_readiness(&self, readiness: Readiness) {
        self.readiness.store(readiness);
    }

    /// How long the connection has been open.
    pub fn age(&self, now: Instant) -> Duration {
        now - self.opened_at
    }

    /// How long ago bytes last passed.
    pub fn idle_time(&self, now: Instant) -> Duration {
        let active_after = Duration::from_micros(self.active_after.load(Ordering::Relaxed));
        self.age(now).saturating_sub(active_after)
    }

    /// Whether the client can be asked to reconnect now, at a cost that `urgency` allows.
    pub fn allows_goodbye(&self, urgency: Urgency, now: Instant) -> bool {
        self.readiness().allows_goodbye(urgency, self.idle_time(now))
    }
}
