//! The moment at which a round's servers are late, so that the search avoids them and hedges with others.
//!
//! It begins as the [hedge delay](HandshakeTimes). But in a wave, answers queue behind each other on both sides, and
//! to dial the whole wave again would only lengthen those queues. So the deadline is extended, within a limit, while
//! the awaited servers are answering other dials, or while no server answers at all.

use std::mem;
use std::time::Duration;

use tokio::time::Instant;
use zklb_balance::{HandshakeTimes, Roster};
use zklb_registry::Address;

pub(super) struct Deadline {
    pub(super) at: Instant,
    began: Instant,
    wait: Duration,
    /// Whether any server had answered when the deadline last passed.
    others_answer: bool,
}

impl Deadline {
    pub(super) fn after(wait: Duration) -> Self {
        let began = Instant::now();
        Self { at: began + wait, began, wait, others_answer: false }
    }

    /// Call this when the deadline has passed, with the number of `searches` that are running. Returns whether it
    /// has been extended.
    pub(super) fn extend(
        &mut self,
        awaited: &[Address],
        searches: usize,
        roster: &Roster<Address>,
    ) -> bool {
        let now = Instant::now();
        let latest = self.began + self.wait + HandshakeTimes::longest_extension(searches);
        let is_working = |server| roster.has_answered(Some(server), (self.at - self.wait).into());
        let are_working = awaited.iter().all(is_working);
        let others_answered =
            mem::replace(&mut self.others_answer, roster.has_answered(None, self.began.into()));
        self.at = latest.min(now + self.wait);
        now < latest && (are_working || !others_answered)
    }
}
