//! One client's estimate of one server's count.
//!
//! The client knows its own sessions exactly, and everyone else's only from counts that arrive late and out of
//! order, in records and in handshakes. The count with the later revision wins. Keeping its own part apart from the
//! others' is what lets a lone process place sessions exactly, however late the records are.

use std::time::{Duration, Instant};

use crate::count::Count;
use crate::servers::count_history::CountHistory;

/// A record whose revision leads the server's own answer by this much is false, and not merely newer. Otherwise one
/// forged revision would outrank every answer for ever.
const IMPOSSIBLE_LEAD: u64 = 1 << 30;
/// For how long a count is taken to be rising after other processes have added to it.
const RISING_FOR: Duration = Duration::from_secs(1);
/// A plain server's count can be this much older than it seems, since even the promptest one has waited to be
/// written and read.
const AGE_ERROR: Duration = Duration::from_millis(150);

#[derive(Debug, Default)]
pub(crate) struct LoadEstimate {
    /// The latest count, less this process's part of it.
    others: Count,
    /// This process's part of the latest count.
    counted: u32,
    /// This process's open sessions now.
    held: u32,
    /// A published revision that the server itself has shown to be false.
    refuted: Option<u64>,
    /// When the others' part was last seen to grow, if that was lately.
    rose_at: Option<Instant>,
    /// This process's dials in flight, which the server may or may not have counted yet.
    pub(crate) dialing: u32,
    /// The dials in flight that have written no hello yet, and so cannot be in any count. Telling them apart keeps a
    /// hot key within its hash bound when many processes bring it at once.
    pub(crate) connecting: u32,
    /// Set if the server's record has no count, as those of other registries have none.
    is_uncounted: bool,
    /// Kept only for a plain server, which counts a connection some time after it has accepted it.
    history: Option<Box<CountHistory>>,
}

impl LoadEstimate {
    /// The count once all of this process's dials have landed.
    pub(crate) fn expected(&self) -> Count {
        let connections = self.others.connections.saturating_add(self.held + self.dialing);
        Count { connections, ..self.others }
    }

    /// The count without this process's dials in flight.
    pub(crate) fn settled(&self) -> Count {
        Count { connections: self.others.connections.saturating_add(self.held), ..self.others }
    }

    /// Whether any count has arrived.
    pub(crate) fn is_known(&self) -> bool {
        self.others.revision > 0
    }

    pub(crate) fn is_uncounted(&self) -> bool {
        self.is_uncounted && !self.is_known()
    }

    /// Puts a guess in the place of the count that the server does not publish.
    pub(crate) fn assume_others(&mut self, connections: u32) {
        self.others.connections = connections;
    }

    /// Whether other processes have lately been adding to the count.
    pub(crate) fn is_rising(&self) -> bool {
        self.rose_at.is_some()
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        self.rose_at.take_if(|at| now >= *at + RISING_FOR);
    }

    pub(crate) fn others(&self) -> u32 {
        self.others.connections
    }

    /// This process's open sessions.
    pub(crate) fn held(&self) -> u32 {
        self.held
    }

    /// The connections that this process has added to a plain server since its latest count.
    pub(crate) fn uncounted(&self) -> u32 {
        if self.is_plain() { (self.held + self.dialing).saturating_sub(self.counted) } else { 0 }
    }

    /// Other processes' connections for each of this one's, if it has enough in the count for the ratio to mean
    /// anything.
    pub(crate) fn others_per_own(&self) -> Option<f64> {
        (self.counted >= 8).then(|| f64::from(self.others.connections) / f64::from(self.counted))
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.history.is_some()
    }

    pub(crate) fn set_plain(&mut self, plain: bool) {
        self.history = plain.then(|| self.history.take().unwrap_or_default());
    }

    /// Records that one of this process's sessions has opened (1) or closed (-1).
    pub(crate) fn hold(&mut self, change: i32, now: Instant) {
        if let Some(history) = &mut self.history {
            history.note(self.held, now);
        }
        self.held = self.held.saturating_add_signed(change);
    }

    /// Moves a session that the server has already counted from the others' part to this process's.
    pub(crate) fn adopt(&mut self) {
        self.held += 1;
        if self.others.connections > 0 {
            self.others.connections -= 1;
            self.counted += 1;
        }
    }

    /// Records a published count of this `age`, unless the same or a later one is known.
    pub(crate) fn read(&mut self, count: Count, age: Duration, now: Instant) {
        self.is_uncounted = self.is_plain() && count.revision == 0 && count.connections == 0;
        let is_newer = count.revision > self.others.revision || !self.is_known();
        if is_newer && self.refuted != Some(count.revision) {
            self.learn(count, age, now);
        }
    }

    /// Records the count in an answer, unless a later one is known.
    pub(crate) fn hear(&mut self, count: Count, now: Instant) {
        match self.others.revision.saturating_sub(count.revision) {
            0 => {}
            1..IMPOSSIBLE_LEAD => return,
            _ => self.refuted = Some(self.others.revision),
        }
        self.learn(count, Duration::ZERO, now);
    }

    fn learn(&mut self, count: Count, age: Duration, now: Instant) {
        let held =
            |age| self.history.as_ref().and_then(|it| it.held(age, now)).unwrap_or(self.held);
        let earlier = held(age + AGE_ERROR);
        let later = held(age);
        let fewest_ours = earlier.min(later);
        let most_ours = earlier.max(later);
        // Anything from none to all of this process's dials and latest streams may be in the count. So the estimate
        // of the others' part moves only as far as the count forces it to.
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

    /// Drops the count of the previous process at this address.
    pub(crate) fn forget_others(&mut self) {
        self.others = Count { connections: 0, revision: 0, ..self.others };
    }
}
