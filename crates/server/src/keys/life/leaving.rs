//! The owner's side of a move.

use std::time::Duration;

use bytes::Bytes;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tracing::debug;
use zklb_balance::Offer;
use zklb_log::warn;
use zklb_net::Backoff;
use zklb_registry::Address;
use zklb_wire::{Frame, GoodbyeReason, KeyHandover};

use super::{Life, guarded};
use crate::keys::destinations::NoDestination;
use crate::keys::handover::{NoRoom, Peer};
use crate::keys::host::{End, Phase};
use crate::keys::tenure::Value;
use crate::session::failure::Failure;
use crate::session::outbox::Dismissal;
use crate::state::offer::{Movable, Progress};

/// How long a move holds the key's other sessions up for running requests. In a drain that grows with each try.
const PATIENCE: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_millis(1600));
/// A key that has been held up in vain then rests for this many times as long.
const REST_RATIO: u32 = 5;
/// How long a key rests after any other failure.
const REST: Duration = Duration::from_millis(500);
/// How long one try of a stopping server waits for the value's lock.
const LOCK_WITHIN: Duration = Duration::from_millis(500);
pub(super) const STREAMS_HELD_FOR: Duration = Duration::from_secs(10);
const SAVE_WITHIN: Duration = Duration::from_secs(3);
/// How long the sessions may take to leave, before the rebalancer is told that they have.
const LEAVE_WITHIN: Duration = Duration::from_secs(1);

/// Why a key is still here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stay {
    NoDestination(NoDestination),
    /// The peer has refused or failed.
    Failed,
    /// A request or a stream is running.
    Busy,
    /// The application could not save the value.
    Unsaved,
}

impl Life<'_> {
    /// Tries to move the key on the terms of `offer`. Returns `None` if it stays.
    pub(super) async fn answer(&mut self, offer: Offer) -> Option<End> {
        // A drain blames the peers for every offer that is declined, so the key's own reasons get no answer there.
        let own_reason = match offer == Offer::ANYWHERE {
            true => Progress::Unasked,
            false => Progress::Declined { bound: true },
        };
        if self.tenure.gate.has_streams() || self.rests_until.is_some() {
            self.hold_streams_back(offer);
            self.rests_until.get_or_insert(Instant::now() + REST);
            self.tenure.set_progress(own_reason);
            return None;
        }
        let patience = PATIENCE.nth(if offer == Offer::ANYWHERE { self.busy_tries } else { 0 });
        let (host, stopping) = (self.host, self.host.state.stopping.child_token());
        let turn = stopping.run_until_cancelled(host.moves.acquire()).await?.ok()?;
        let stay = match self.try_to_move(offer, Some(patience), turn).await {
            Ok(end) => return Some(end),
            Err(stay) => stay,
        };
        debug!("the key {} stays: {stay:?}", self.tenure.name);
        self.tenure.resume();
        self.phase.send_replace(Phase::Serving(self.tenure.clone()));
        self.busy_tries = if stay == Stay::Busy { self.busy_tries.saturating_add(1) } else { 0 };
        let rest = match stay {
            Stay::Busy => REST_RATIO * patience,
            Stay::Unsaved => REST_RATIO * SAVE_WITHIN,
            Stay::NoDestination(_) | Stay::Failed => REST,
        };
        self.rests_until = Some(Instant::now() + rest);
        self.tenure.set_progress(match stay {
            Stay::Busy | Stay::Unsaved => own_reason,
            Stay::NoDestination(_) => Progress::Declined { bound: true },
            Stay::Failed => Progress::Declined { bound: false },
        });
        None
    }

    /// Streams that overlap would keep the key here for ever. So in a drain new ones wait, for half of the time at most.
    fn hold_streams_back(&mut self, offer: Offer) {
        let is_due = self.streams_held_at.is_none_or(|at| at.elapsed() >= 2 * STREAMS_HELD_FOR);
        if offer == Offer::ANYWHERE && is_due && self.tenure.gate.has_streams() {
            warn!(
                "the key {} cannot leave until its streamed replies have ended",
                self.tenure.name
            );
            self.streams_held_at = Some(Instant::now());
            self.tenure.gate.hold_streams_back(true);
        }
    }

    /// Moves the key whatever its sessions do, or gives it up if that cannot be done in time.
    pub(super) async fn leave_stopping_server(&mut self) -> End {
        let state = &self.host.state;
        let part_of_timeout =
            |part| state.begin_stop() + state.settings().drain_timeout.mul_f64(part);
        let (stop_waiting_at, give_up_at) = (part_of_timeout(0.75), part_of_timeout(0.9));
        self.tenure.gate.close();
        let _ = timeout_at(stop_waiting_at, self.tenure.gate.emptied()).await;
        let mut backoff = Backoff::default();
        let host = self.host;
        loop {
            let turn = timeout_at(give_up_at, host.moves.acquire()).await;
            let (Ok(Ok(turn)), true) = (turn, Instant::now() < give_up_at) else {
                warn!("no other server has taken the key {} in time", self.tenure.name);
                break;
            };
            match self.try_to_move(Offer::ANYWHERE, None, turn).await {
                Ok(end) => return end,
                Err(Stay::NoDestination(NoDestination::NoPeer) | Stay::Unsaved) => break,
                Err(_) => sleep_until(give_up_at.min(Instant::now() + backoff.next_pause())).await,
            }
        }
        self.give_up(GoodbyeReason::Draining).await
    }

    /// With no `patience`, it waits for neither requests nor streams. After a failure the sessions are still held up.
    pub(super) async fn try_to_move(
        &mut self,
        offer: Offer,
        patience: Option<Duration>,
        turn: SemaphorePermit<'_>,
    ) -> Result<End, Stay> {
        let (host, tenure) = (self.host, self.tenure.clone());
        if !host.registry.is_connected() {
            return Err(Stay::NoDestination(NoDestination::Unknown));
        }
        let chosen =
            host.destinations.choose(&host.state, tenure.size(), offer, self.prefers_zone).await;
        let (address, ceiling) = chosen.map_err(Stay::NoDestination)?;
        let failed = |cause: Failure| {
            if !cause.is::<NoRoom>() {
                warn!("cannot hand the key {} over to {address}: {cause}", tenure.name);
            }
            host.destinations.avoid(&address);
            Stay::Failed
        };
        let dial = Peer::dial(&host.state, &address, &tenure.name, ceiling, self.prefers_zone);
        let mut peer = dial.await.map_err(failed)?;

        tenure.gate.close();
        let still = async {
            if patience.is_some() {
                tenure.gate.emptied().await;
            }
            tenure.value.lock().await
        };
        let still = peer
            .while_alive(timeout(patience.unwrap_or(LOCK_WITHIN), still))
            .await
            .map_err(failed)?;
        let mut value = still
            .ok()
            .filter(|_| patience.is_none() || !tenure.gate.has_streams())
            .ok_or(Stay::Busy)?;
        let state =
            peer.while_alive(self.save(&mut value)).await.map_err(failed)?.map_err(|failure| {
                warn!(
                    "cannot move the key {}, since it was not saved: {:?}",
                    tenure.name,
                    failure.to_string()
                );
                Stay::Unsaved
            })?;

        self.phase.send_replace(Phase::Unsettled);
        let followers = {
            let mut members = tenure.members.lock();
            members.is_sealed = true;
            members.followers(tenure.token)
        };
        if let Err(cause) = peer.hand_over(&self.claim, KeyHandover { followers, state }).await {
            match self.term.owner.take_over(&tenure.name, &self.claim).await {
                Ok(Some((claim, _))) => {
                    self.claim = claim;
                    return Err(failed(cause));
                }
                Ok(None) => {}
                // It cannot be told who owns the key, so this server must not use it again.
                Err(error) => {
                    warn!("cannot keep the key {}: {error}", tenure.name);
                    tenure.end();
                    drop(value);
                    return Ok(self.give_up(GoodbyeReason::Other).await);
                }
            }
        }
        tenure.end();
        drop((value, peer, turn));
        Ok(self.send_sessions_to(address).await)
    }

    async fn save(&self, value: &mut Option<Value>) -> Result<Bytes, Failure> {
        let value = value.as_mut().filter(|_| self.tenure.is_held()).ok_or("it is lost")?;
        let saved = timeout(SAVE_WITHIN, guarded(async { value.save_boxed().await })).await;
        let state = saved.map_err(|_| format!("that took over {SAVE_WITHIN:?}"))??;
        match (state.len(), self.tenure.max_payload) {
            (size, limit) if size > limit => {
                Err(format!("its {size} bytes are over the limit of {limit}").into())
            }
            _ => Ok(state),
        }
    }

    async fn send_sessions_to(&self, owner: Address) -> End {
        let tenure = &self.tenure;
        let follow = Frame::Follow { ticket: tenure.token, owner: owner.to_string() };
        tenure.members.lock().dismiss(&Dismissal::Follow(follow));
        let end = End::Elsewhere(owner);
        self.phase.send_replace(Phase::Gone(end.clone()));
        let all_left = async {
            while tenure.size() > 0 {
                tenure.changed.notified().await;
            }
        };
        let _ = timeout(LEAVE_WITHIN, all_left).await;
        tenure.set_progress(Progress::Moved);
        end
    }
}
