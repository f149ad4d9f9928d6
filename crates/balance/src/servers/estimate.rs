//! One client's best guess at one server's count.
//!
//! The client knows its own sessions exactly and everyone else's only from counts that arrive late
//! and out of order. Keeping the two apart is what lets a lone client place sessions perfectly.

use std::time::{Duration, Instant};

use crate::count::Count;
use crate::servers::count_history::CountHistory;

#[derive(Debug, Default)]
pub(crate) struct LoadEstimate {
    /// The latest count, less our own part of it.
    others: Count,
    /// Our own part of it.
    counted: u32,
    held: u32,
    /// Our handshakes under way, which the server may or may not have counted yet.
    pub(crate) dialing: u32,
    /// Kept for a plain server, which counts a connection only some time after it has taken it.
    history: Option<Box<CountHistory>>,
}

impl LoadEstimate {
    /// The count once all our handshakes have landed.
    pub(crate) fn expected(&self) -> Count {
        let connections = self.others.connections.saturating_add(self.held + self.dialing);
        Count { connections, ..self.others }
    }

    pub(crate) fn others(&self) -> u32 {
        self.others.connections
    }

    /// Our open sessions.
    pub(crate) fn held(&self) -> u32 {
        self.held
    }

    /// What we have added to a plain server since it was counted.
    pub(crate) fn uncounted(&self) -> u32 {
        if self.is_plain() { (self.held + self.dialing).saturating_sub(self.counted) } else { 0 }
    }

    /// Others' connections for each of ours, if the count has enough of ours to tell.
    pub(crate) fn others_per_own(&self) -> Option<f64> {
        (self.counted >= 8).then(|| f64::from(self.others.connections) / f64::from(self.counted))
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.history.is_some()
    }

    pub(crate) fn set_plain(&mut self, plain: bool) {
        self.history = plain.then(|| self.history.take().unwrap_or_default());
    }

    /// One of our sessions has opened (1) or closed (-1).
    pub(crate) fn hold(&mut self, change: i32, now: Instant) {
        if let Some(history) = &mut self.history {
            history.note(self.held, now);
        }
        self.held = self.held.saturating_add_signed(change);
    }

    /// Takes in a count of this `age`, unless a later one is known.
    pub(crate) fn learn(&mut self, count: Count, age: Duration, now: Instant) {
        if count.revision <= self.others.revision && self.others.revision > 0 {
            return;
        }
        let held_then = self.history.as_ref().and_then(|history| history.held(age, now));
        self.counted = held_then.unwrap_or(self.held);
        // Anything from none to all of our handshakes may be in the count, so the estimate moves
        // only as far as the count forces it to.
        let most = count.connections.saturating_sub(self.counted);
        let least = most.saturating_sub(self.dialing);
        self.others = Count { connections: self.others.connections.clamp(least, most), ..count };
    }

    /// Drops what was learned from a process that is no longer there.
    pub(crate) fn forget_others(&mut self) {
        self.others = Count { connections: 0, revision: 0, ..self.others };
    }
}
