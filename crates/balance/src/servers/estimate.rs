//! One client's best guess at one server's count.
//!
//! The client knows its own sessions exactly and everyone else's only from counts that arrive late
//! and out of order. Keeping the two apart is what lets a lone client place sessions perfectly.

use std::mem;
use std::time::{Duration, Instant};

use crate::count::Count;
use crate::servers::count_history::CountHistory;

/// No answer is overtaken by so many changes on its way.
const IMPOSSIBLE_LEAD: u64 = 1 << 30;
/// For how long after others have added to a count they are taken to be still at it.
const RISING_FOR: Duration = Duration::from_secs(1);
/// A plain server's count can be this much older than it seems, since even the promptest has waited to be written
/// and read.
const AGE_ERROR: Duration = Duration::from_millis(150);

#[derive(Debug, Default)]
pub(crate) struct LoadEstimate {
    /// The latest count, less our own part of it.
    others: Count,
    /// Our own part of it.
    counted: u32,
    held: u32,
    /// A published revision that the server itself has shown to be false.
    refuted: Option<u64>,
    /// Set from a refusal until no handshake is left.
    is_refusing: bool,
    /// When the others' part was last seen to grow, if that was lately.
    rose_at: Option<Instant>,
    /// Our handshakes under way, which the server may or may not have counted yet.
    pub(crate) dialing: u32,
    /// Those of them whose hello has yet to be written, and so are in no count.
    pub(crate) connecting: u32,
    /// Kept for a plain server, which counts a connection only some time after it has taken it.
    history: Option<Box<CountHistory>>,
}

impl LoadEstimate {
    /// The count once all our handshakes have landed.
    pub(crate) fn expected(&self) -> Count {
        let connections = self.others.connections.saturating_add(self.held + self.dialing);
        Count { connections, ..self.others }
    }

    /// The count without them.
    pub(crate) fn settled(&self) -> Count {
        Count { connections: self.others.connections.saturating_add(self.held), ..self.others }
    }

    /// Whether any count has come.
    pub(crate) fn is_known(&self) -> bool {
        self.others.revision > 0
    }

    /// Whether other processes have lately been adding to it.
    pub(crate) fn is_rising(&self) -> bool {
        self.rose_at.is_some()
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        self.rose_at.take_if(|at| now >= *at + RISING_FOR);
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

    /// One of our handshakes is over.
    pub(crate) fn end_dial(&mut self) {
        self.dialing -= 1;
        self.is_refusing &= self.dialing > 0;
    }

    /// One of our sessions has opened (1) or closed (-1).
    pub(crate) fn hold(&mut self, change: i32, now: Instant) {
        if let Some(history) = &mut self.history {
            history.note(self.held, now);
        }
        self.held = self.held.saturating_add_signed(change);
    }

    /// A session that the server has counted all along is ours from now on.
    pub(crate) fn adopt(&mut self) {
        self.held += 1;
        if self.others.connections > 0 {
            self.others.connections = self.others.connections - 1;
            self.counted = self.counted + 1;
        }
    }

    /// Takes in a published count of this `age`, unless it is known, or a later one is.
    pub(crate) fn read(&mut self, count: Count, age: Duration, now: Instant) {
        let is_news = count.revision > self.others.revision || !self.is_known();
        if is_news && self.refuted != Some(count.revision) {
            self.learn(count, age, now);
        }
    }

    /// Takes in the count in an answer, unless a later one is known.
    pub(crate) fn hear(&mut self, count: Count, now: Instant) {
        match self.others.revision.saturating_sub(count.revision) {
            0 => {}
            1..IMPOSSIBLE_LEAD => return,
            _ => self.refuted = Some(self.others.revision),
        }
        self.learn(count, Duration::ZERO, now);
    }

    /// A ceiling has been refused at this count. At the first refusal of a wave our other handshakes are faring no
    /// better, so none is in it. Later counts may include those of the next wave.
    pub(crate) fn turned_away(&mut self, count: Count) {
        let is_first = !mem::replace(&mut self.is_refusing, self.dialing > 0);
        if is_first && count.revision == self.others.revision {
            self.others.connections = count.connections.saturating_sub(self.held);
        }
    }

    fn learn(&mut self, count: Count, age: Duration, now: Instant) {
        let held =
            |age| self.history.as_ref().and_then(|it| it.held(age, now)).unwrap_or(self.held);
        let earlier = held(age + AGE_ERROR);
        let later = held(age);
        let fewest_ours = earlier.min(later);
        let most_ours = earlier.max(later);
        // Anything from none to all of our handshakes and latest streams may be in the count, so the estimate
        // moves only as far as the count forces it to.
        let most = count.connections.saturating_sub(fewest_ours);
        let least = count
            .connections
            .saturating_sub(most_ours + self.dialing.saturating_sub(self.connecting));
        if self.is_known() && least > self.others.connections {
            self.rose_at = Some(now);
        }
        self.others = Count { connections: self.others.connections.clamp(least, most), ..count };
        self.counted = (count.connections - self.others.connections).clamp(fewest_ours, most_ours);
    }

    /// Drops what was learned from a process that is no longer there.
    pub(crate) fn forget_others(&mut self) {
        self.others = Count { connections: 0, revision: 0, ..self.others };
    }
}
