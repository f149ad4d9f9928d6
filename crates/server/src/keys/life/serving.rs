//! The time in which a key serves, and waits for a reason to leave.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use zklb_balance::Offer;
use zklb_log::warn;
use zklb_registry::settings::value::YEAR;
use zklb_wire::GoodbyeReason;

use super::Life;
use super::leaving::STREAMS_HELD_FOR;
use crate::keys::host::End;
use crate::state::counter::Standing;
use crate::state::offer::{Movable, Progress};

/// How long a place and the pushes are kept for a session that is on its way from the last owner.
const FOLLOW_WITHIN: Duration = Duration::from_secs(10);

/// A time in which the key has had no session.
#[derive(Clone, Copy)]
struct Disuse {
    ends_key_at: Instant,
    /// How many sessions had ever joined when it began. One may come and go without waking the task in between.
    arrivals: u64,
}

impl Life<'_> {
    pub(super) async fn serve(&mut self) -> End {
        let (tenure, state) = (self.tenure.clone(), &self.host.state);
        let mut directives = state.directives();
        let stopping = state.stopping.child_token();
        let mut expected_until = Some(Instant::now() + FOLLOW_WITHIN);
        let mut disuse = None;
        let mut unfinished = None;
        loop {
            let now = Instant::now();
            if expected_until.take_if(|until| *until <= now).is_some() {
                tenure.members.lock().forget_expected();
            }
            if self.rests_until.take_if(|until| *until <= now).is_some()
                && tenure.progress() != Progress::Open
            {
                tenure.set_progress(Progress::Unasked);
            }
            disuse = self.review_disuse(disuse, now);
            let is_draining = directives.borrow_and_update().is_draining();
            let held_until = self.streams_held_at.map(|at| at + STREAMS_HELD_FOR);
            let held_until = held_until.filter(|until| is_draining && now < *until);
            if self.streams_held_at.is_some() && held_until.is_none() {
                tenure.gate.hold_streams_back(false);
                tenure.members.lock().wake();
            }

            // A key with no session is in no count and gets no offer, so it must see to a drain by itself.
            let must_leave = is_draining && disuse.is_some();
            let count = || state.counter.count_as(Standing::Straggler);
            unfinished = must_leave.then(|| unfinished.take().unwrap_or_else(count));
            let own_offer = (must_leave && self.rests_until.is_none()).then_some(Offer::ANYWHERE);

            if !tenure.is_held() {
                if tenure.has_ended() {
                    warn!(
                        "dropping the key {}, since a panic may have left it half changed",
                        tenure.name
                    );
                }
                return Box::pin(self.give_up(GoodbyeReason::Other)).await;
            } else if stopping.is_cancelled() {
                return Box::pin(self.leave_stopping_server()).await;
            } else if disuse.is_some_and(|it| it.ends_key_at <= now) && self.seal_if_unused() {
                return Box::pin(self.give_up(GoodbyeReason::Other)).await;
            } else if let Some(offer) = tenure.take_offer().or(own_offer) {
                match Box::pin(self.answer(offer)).await {
                    Some(end) => return end,
                    None => continue,
                }
            }
            let timers =
                [disuse.map(|it| it.ends_key_at), expected_until, self.rests_until, held_until];
            tokio::select! {
                () = tenure.changed.notified() => {}
                _ = directives.changed() => {}
                () = stopping.cancelled() => {}
                () = sleep_until(timers.into_iter().flatten().min().unwrap_or(now + YEAR)) => {}
            }
        }
    }

    fn review_disuse(&self, so_far: Option<Disuse>, now: Instant) -> Option<Disuse> {
        let members = self.tenure.members.lock();
        let arrivals = members.arrivals();
        let new = Disuse { ends_key_at: now + self.host.state.config.key_idle_timeout, arrivals };
        (members.len() == 0).then(|| so_far.filter(|it| it.arrivals == arrivals).unwrap_or(new))
    }

    fn seal_if_unused(&self) -> bool {
        let mut members = self.tenure.members.lock();
        members.is_sealed = members.len() == 0;
        members.is_sealed
    }
}
