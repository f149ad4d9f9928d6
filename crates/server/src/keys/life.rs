//! A key's task: it becomes the owner, has the value made, and serves until the key moves or is given up.

mod leaving;
mod opening;
mod serving;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout};
use zklb_log::warn;
use zklb_net::sys;
use zklb_registry::{Claim, Claimed, KeyName};
use zklb_wire::{GoodbyeReason, KeyHandover};

use super::host::{End, Host, Phase, Term};
use super::tenure::Tenure;
use crate::session::failure::Failure;
use crate::session::outbox::Dismissal;
use crate::state::counter::Standing;
use crate::state::offer::{Movable, Progress};

/// Why a key comes to this server.
pub(super) enum Origin {
    /// A session wants it.
    Session { prefers_zone: bool },
    /// Its owner hands it over, and is told once that is done.
    Handover { claim: Claim, key: KeyHandover, prefers_zone: bool, done: oneshot::Sender<()> },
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
    /// When a drain has last begun to hold new streams back.
    streams_held_at: Option<Instant>,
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
    // Polling a token takes its lock, so each key has tokens of its own.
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
    sys::spawn(async move { drop(tenure.value.lock().await.take()) });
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
                streams_held_at: None,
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
                claim,
                key: KeyHandover { followers, state },
                prefers_zone,
                done,
            } => {
                let taken = term.owner.take_over(name, &claim).await;
                let (claim, token) = taken.map_err(failed)?.ok_or(End::Free)?;
                let life = own(claim, token, prefers_zone);
                life.tenure
                    .members
                    .lock()
                    .expect(followers, || Some(host.state.counter.count_as(Standing::Load)));
                let _ = done.send(());
                Ok((life, Some(state)))
            }
        }
    }

    async fn open_and_serve(&mut self, state: Option<Bytes>) -> End {
        if let Err(end) = Box::pin(self.open(state)).await {
            return end;
        }
        self.phase.send_replace(Phase::Serving(self.tenure.clone()));
        let _entry = self.host.state.table.insert(self.tenure.clone(), self.prefers_zone);
        self.serve().await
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
