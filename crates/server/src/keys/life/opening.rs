//! Having the application make a key's value.
//!
//! A state that has been handed over is nowhere else, so a failure must not lose it. It is first tried again here. It is
//! then handed on to a server that may do better, as one of the last version does if a new one cannot read it.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep_until, timeout_at};
use zklb_balance::Offer;
use zklb_log::warn;
use zklb_net::Backoff;
use zklb_wire::GoodbyeReason;

use super::{Life, guarded};
use crate::keys::host::{End, Phase};
use crate::keys::tenure::Unopened;
use crate::session::failure::{Denied, Failure};

/// How long all the tries together may take.
const OPEN_WITHIN: Duration = Duration::from_secs(30);
const PAUSES: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
/// After this many failures, each further one is followed by a try to hand the state on.
const OWN_TRIES: u32 = 3;

impl Life<'_> {
    /// Fails if the key has left this server instead.
    pub(super) async fn open(&mut self, state: Option<Bytes>) -> Result<(), End> {
        let deadline = Instant::now() + OPEN_WITHIN;
        let mut failures = 0;
        let end = loop {
            self.phase.send_replace(Phase::Opening(self.tenure.clone()));
            let Err(failure) = self.try_to_open(state.clone(), deadline).await else {
                return Ok(());
            };
            if let Some(message) = Denied::find_in(&failure) {
                break End::Denied(message);
            }
            warn!("cannot open the key {}: {:?}", self.tenure.name, failure.to_string());
            let again_at = Instant::now() + PAUSES.nth(failures);
            failures += 1;
            let has_time = again_at < deadline;
            if let Some(state) = state.clone().filter(|_| failures >= OWN_TRIES || !has_time)
                && let Some(end) = self.hand_on(state).await
            {
                return Err(end);
            } else if state.is_none() || !has_time {
                break End::Failed("its key cannot be opened".into());
            }
            sleep_until(again_at).await;
        };
        self.give_up(GoodbyeReason::Other).await;
        Err(end)
    }

    async fn try_to_open(&self, state: Option<Bytes>, deadline: Instant) -> Result<(), Failure> {
        let mut value = self.tenure.value.lock().await;
        let opening = guarded(async { (self.host.open)(self.tenure.clone(), state).await });
        let opened = timeout_at(deadline, opening).await;
        *value = Some(opened.map_err(|_| format!("that took over {OPEN_WITHIN:?}"))??);
        Ok(())
    }

    /// This server then refuses the key for a while, so that it cannot go round in a circle.
    async fn hand_on(&mut self, state: Bytes) -> Option<End> {
        let host = self.host;
        *self.tenure.value.lock().await = Some(Box::new(Unopened(state)));
        host.refuse_for_a_while(&self.tenure.name);
        let turn = host.moves.acquire().await.ok()?;
        let end = self.try_to_move(Offer::ANYWHERE, None, turn).await.ok();
        if end.is_none() {
            self.tenure.resume();
        }
        end
    }
}
