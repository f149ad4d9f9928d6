//! When a server is late with its answer, so that a search goes on without it.

use std::mem;
use std::time::Duration;

use tokio::time::Instant;
use zklb_balance::{HandshakeTimes, Roster};
use zklb_registry::Address;

pub(super) struct Deadline {
    pub(super) at: Instant,
    began: Instant,
    wait: Duration,
    /// Whether any server had answered when it last passed.
    others_answer: bool,
}

impl Deadline {
    pub(super) fn after(wait: Duration) -> Self {
        let began = Instant::now();
        Self { at: began + wait, began, wait, others_answer: false }
    }

    /// Moves it once it has passed, if the `awaited` are merely working through a wave of so many `searches`, or
    /// if no server is any quicker. To dial a whole wave again would only add to the queues. Returns whether it
    /// has moved.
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
