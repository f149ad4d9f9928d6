//! One client's best guess at one server's count.
//!
//! The client knows its own sessions exactly and everyone else's only from counts that arrive late
//! and out of order. Keeping the two apart is what lets a lone client place sessions perfectly.

use crate::count::Count;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Belief {
    /// The latest count, less our own part of it.
    others: Count,
    /// Our open sessions.
    pub(crate) held: u32,
    /// Our handshakes under way, which the server may or may not have counted yet.
    pub(crate) dialing: u32,
}

impl Belief {
    /// The count once all our handshakes have landed.
    pub(crate) fn expected(&self) -> Count {
        let connections = self.others.connections.saturating_add(self.held + self.dialing);
        Count { connections, ..self.others }
    }

    pub(crate) fn others(&self) -> u32 {
        self.others.connections
    }

    /// Takes in a count, unless a later one is known.
    pub(crate) fn learn(&mut self, count: Count) {
        if count.revision <= self.others.revision && self.others.revision > 0 {
            return;
        }
        // Anything from none to all of our handshakes may be in the count, so the belief moves
        // only as far as the count forces it to.
        let most = count.connections.saturating_sub(self.held);
        let least = most.saturating_sub(self.dialing);
        self.others = Count { connections: self.others.connections.clamp(least, most), ..count };
    }

    /// Drops what was learned from a process that is no longer there.
    pub(crate) fn forget_others(&mut self) {
        self.others = Count { connections: 0, revision: 0, ..self.others };
    }
}
