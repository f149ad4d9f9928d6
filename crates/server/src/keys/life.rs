//! A key's task: it becomes the owner, has the value made, and serves until the key moves or is given up.

mod leaving;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use zklb_balance::Offer;
use zklb_log::warn;
use zklb_net::Backoff;
use zklb_registry::settings::value::YEAR;
use zklb_registry::{Claim, Claimed, KeyName};
use zklb_wire::{Follower, GoodbyeReason, KeyHandover};

use super::host::{End, Host, Phase, Term};
use super::tenure::Tenure;
use crate::session::failure::Failure;
use crate::session::outbox::Dismissal;
use crate::state::counter::Standing;
use crate::state::offer::{Movable, Progress};

/// How long a place and the pushes are kept for a session that is on its way from the last owner.
const FOLLOW_WITHIN: Duration = Duration::from_secs(10);
/// How often the application may fail to make a value from a state that has been handed over, before that is lost.
const OPENING_TRIES: u32 = 6;

/// Why a key comes to this server.
pub(super) enum Origin {
    /// A session wants it.
    Session { prefers_zone: bool },
    /// Its owner hands it over, and is told once that is done.
    Handover { key: KeyHandover, prefers_zone: bool, done: oneshot::Sender<()> },
}

/// A key that this server owns.
struct Life<'a> {
    host: &'a Host,
    term: &'a Term,
    phase: &'a watch::Sender<Phase>,
    tenure: Arc<Tenure>,
    claim: Claim,
    /// Whether its first session preferred this server's zone.
    prefers_zone: bool,
    /// How many moves in a row have been given up because a request was running.
    busy_tries: u32,
    /// After a move has failed, no other is tried before this.
    rests_until: Option<Instant>,
}

pub(super) async fn run(
    host: &Host,
    term: &Term,
    name: &KeyName,
    origin: Origin,
    phase: &watch::Sender<Phase>,
) -> End {
    let lost = || End::Failed("the server has lost its lease".into());
    let acquired = Box::pin(Life::acquire(host, term, name, origin, phase));
    let (mut life, state) = match term.ended.run_until_cancelled(acquired).await {
        Some(Ok(acquired)) => acquired,
        Some(Err(end)) => return end,
        None => return lost(),
    };
    host.state.counter.count_keys(1);
    let ended = term.ended.child_token();
    let end = ended.run_until_cancelled(life.open_and_serve(state)).await;

    let tenure = life.tenure;
    tenure.end();
    if end.is_none() {
        tenure
            .members
            .lock()
            .dismiss(&Dismissal::Goodbye(GoodbyeReason::Other, "the server has lost the key"));
    }
    if tenure.progress() != Progress::Moved {
        tenure.set_progress(Progress::Closed);
    }
    host.state.counter.count_keys(-1);
    // The value may hold a handle on its own key, and must be dropped to break that cycle. A request may have it locked.
    zklb_net::sys::spawn(async move { drop(tenure.value.lock().await.take()) });
    end.unwrap_or_else(lost)
}

/// Runs the application's code, and turns its panic into a failure.
async fn guarded<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| Err("it panicked".into()))
}

impl<'a> Life<'a> {
    /// Becomes the owner in ZooKeeper. Also returns any state that has been handed over.
    async fn acquire(
        host: &'a Host,
        term: &'a Term,
        name: &KeyName,
        origin: Origin,
        phase: &'a watch::Sender<Phase>,
    ) -> Result<(Self, Option<Bytes>), End> {
        let failed = |error: zklb_registry::Error| End::Failed(error.to_string());
        let own = |claim, token, prefers_zone| {
            let limit = host.state.config.max_frame;
            let tenure = Tenure::new(name.clone(), token, limit, Some(term.owner.clone()));
            Self {
                host,
                term,
                phase,
                tenure,
                claim,
                prefers_zone,
                busy_tries: 0,
                rests_until: None,
            }
        };
        match origin {
            Origin::Session { prefers_zone } => {
                match term.owner.claim(name).await.map_err(failed)? {
                    Claimed::Ours(claim, token) => Ok((own(claim, token, prefers_zone), None)),
                    Claimed::Theirs(owner) => Err(End::Elsewhere(owner)),
                }
            }
            Origin::Handover {
                key: KeyHandover { owner, secret, followers, state },
                prefers_zone,
                done,
            } => {
                let taken = term.owner.take_over(name, &Claim { owner, secret }).await;
                let (claim, token) = taken.map_err(failed)?.ok_or(End::Free)?;
                let life = own(claim, token, prefers_zone);
                life.expect(followers);
                let _ = done.send(());
                Ok((life, Some(state)))
            }
        }
    }

    fn expect(&self, followers: Vec<Follower>) {
        let count = || self.host.state.counter.count_as(Standing::Load);
        self.tenure.members.lock().expect(followers, count, Instant::now() + FOLLOW_WITHIN);
    }

    async fn open_and_serve(&mut self, state: Option<Bytes>) -> End {
        self.phase.send_replace(Phase::Opening(self.tenure.clone()));
        if let Err(failure) = Box::pin(self.open(state)).await {
            let cause =
                format!("cannot open the key {}: {:?}", self.tenure.name, failure.to_string());
            warn!("{cause}");
            Box::pin(self.give_up(GoodbyeReason::Other)).await;
            return End::Failed(cause);
        }
        self.phase.send_replace(Phase::Serving(self.tenure.clone()));
        let _entry = self.host.state.table.insert(self.tenure.clone(), self.prefers_zone);
        self.serve().await
    }

    async fn open(&self, state: Option<Bytes>) -> Result<(), Failure> {
        let mut value = self.tenure.value.lock().await;
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        let mut tries_left = if state.is_some() { OPENING_TRIES } else { 1 };
        loop {
            tries_left -= 1;
            match guarded(async { (self.host.open)(self.tenure.clone(), state.clone()).await })
                .await
            {
                Ok(opened) => {
                    *value = Some(opened);
                    return Ok(());
                }
                Err(failure) if tries_left == 0 => return Err(failure),
                Err(_) => sleep(backoff.next_exact()).await,
            }
        }
    }

    async fn serve(&mut self) -> End {
        let (tenure, state) = (self.tenure.clone(), &self.host.state);
        let mut directives = state.directives();
        let stopping = state.stopping.child_token();
        let mut idle_at = None;
        // A drain is not complete while a key is left, even one with no session.
        let mut unfinished = None;
        loop {
            let now = Instant::now();
            let is_draining = directives.borrow_and_update().is_draining();
            let (size, expected_until, arrivals) = {
                let mut members = tenure.members.lock();
                if members.expected_until.is_some_and(|until| until <= now) {
                    members.forget_expected();
                }
                (members.len(), members.expected_until, members.arrivals())
            };
            idle_at = idle_at.filter(|(_, before)| *before == arrivals);
            idle_at = (size == 0)
                .then(|| idle_at.unwrap_or((now + state.config.key_idle_timeout, arrivals)));
            let is_left_behind = is_draining && size == 0;
            unfinished = is_left_behind.then(|| {
                unfinished.take().unwrap_or_else(|| state.counter.count_as(Standing::Straggler))
            });
            if self.rests_until.take_if(|until| *until <= now).is_some()
                && tenure.progress() != Progress::Open
            {
                tenure.set_progress(Progress::Unasked);
            }

            // The rebalancer makes no offer to a key with no session.
            let own_offer =
                (is_left_behind && self.rests_until.is_none()).then_some(Offer::ANYWHERE);
            if !tenure.is_held() {
                return Box::pin(self.give_up(GoodbyeReason::Other)).await;
            } else if stopping.is_cancelled() {
                return Box::pin(self.leave_stopping_server()).await;
            } else if idle_at.is_some_and(|(at, _)| at <= now) && self.seal_if_unused() {
                return Box::pin(self.give_up(GoodbyeReason::Other)).await;
            } else if let Some(offer) = tenure.take_offer().or(own_offer) {
                match Box::pin(self.answer(offer)).await {
                    Some(end) => return end,
                    None => continue,
                }
            }
            let timers = [idle_at.map(|(at, _)| at), expected_until, self.rests_until];
            tokio::select! {
                () = tenure.changed.notified() => {}
                _ = directives.changed() => {}
                () = stopping.cancelled() => {}
                () = sleep_until(timers.into_iter().flatten().min().unwrap_or(now + YEAR)) => {}
            }
        }
    }

    fn seal_if_unused(&self) -> bool {
        let mut members = self.tenure.members.lock();
        members.is_sealed = members.len() == 0;
        members.is_sealed
    }

    /// Frees the key, with no next owner. Its sessions are told `reason`.
    async fn give_up(&self, reason: GoodbyeReason) -> End {
        let tenure = &self.tenure;
        tenure.members.lock().is_sealed = true;
        self.phase.send_replace(Phase::Unsettled);
        let release = async {
            let mut value = tenure.value.lock().await;
            if let Some(value) = value.take_if(|_| tenure.is_held()) {
                guarded(async { value.release_boxed().map(Ok).await }).await?;
            }
            Ok::<_, Failure>(())
        };
        if !matches!(timeout(self.host.state.settings().drain_timeout, release).await, Ok(Ok(()))) {
            warn!("the release of the key {} has panicked or taken too long", tenure.name);
        }
        tenure.end();
        tenure
            .members
            .lock()
            .dismiss(&Dismissal::Goodbye(reason, "the server has given the key up"));
        if let Err(error) = self.term.owner.release(&tenure.name, &self.claim).await {
            warn!("cannot give the key {} up: {error}", tenure.name);
        }
        End::Free
    }
}
