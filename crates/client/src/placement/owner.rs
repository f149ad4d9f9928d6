//! Reaching the owner of a session's key, which a server has named or the client remembers.

use std::num::NonZeroUsize;
use std::time::Duration;

use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use zklb_registry::Address;
use zklb_wire::{Ask, Capabilities, Feature, Hello};

use super::claim::Claim;
use super::dial::{Answer, Placed, Terms, redirect};
use super::identity::SessionIdentity;
use super::search::Purpose;
use super::{OwnError, Placer};
use crate::error::ConnectError;

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// The most owners that are asked in a row. There is more than one only if the key moves meanwhile.
const MOST_OWNERS: usize = 4;
/// An owner that has not answered within this time, or within a few hedge delays if that is longer, may be frozen. The
/// other servers are asked again, since they will own the key once its lease has ended.
const LEAST_PATIENCE: Duration = Duration::from_millis(1200);

type Outcome = Result<Placed, ConnectError>;

/// The last known owners of the keys that have been used most recently.
pub(crate) struct Owners(Mutex<LruCache<Bytes, Address>>);

impl Default for Owners {
    fn default() -> Self {
        Self(LruCache::sparse(REMEMBERED).into())
    }
}

impl Owners {
    pub(crate) fn remember(&self, session: &SessionIdentity, owner: Address) {
        if let Some(key) = &session.key {
            self.0.lock().put(key.name.clone(), owner);
        }
    }

    /// Forgets the owner of the session's key, unless it is known to be another than `owner` by now.
    pub(crate) fn forget(&self, session: &SessionIdentity, owner: &Address) {
        let mut owners = self.0.lock();
        if let Some(key) = session.key.as_ref().filter(|key| owners.peek(&key.name) == Some(owner))
        {
            owners.pop(&key.name);
        }
    }

    fn recall(&self, session: &SessionIdentity) -> Option<Address> {
        let key = session.key.as_ref()?;
        self.0.lock().get(&key.name).cloned()
    }
}

impl Placer {
    /// Asks the last known owner of the session's key. Returns `None` if a search is needed.
    pub(super) async fn ask_last_owner(&self, purpose: &Purpose) -> Option<Outcome> {
        let session = purpose.identity()?;
        let owner = self.owners.recall(session)?;
        let outcome = Box::pin(self.follow(session, owner)).await;
        matches!(outcome, Ok(_) | Err(ConnectError::Denied(_))).then_some(outcome)
    }

    /// Follows any redirect that a search has `found`. Returns `None` if the caller should search again.
    pub(super) async fn reach_owner(
        &self,
        purpose: &Purpose,
        found: Outcome,
        own: &OwnError,
    ) -> Option<Outcome> {
        let Some(session) = purpose.identity() else { return Some(found) };
        let outcome = match found {
            Err(ConnectError::OwnerUnavailable { owner, .. }) => {
                Box::pin(self.follow(session, owner)).await
            }
            found => found.and_then(|placed| self.accept(session, placed)),
        };
        match outcome {
            Ok(_) | Err(ConnectError::Denied(_)) => Some(outcome),
            Err(error) => {
                *own.lock() = Some(error.clone());
                self.report(error);
                None
            }
        }
    }

    fn accept(&self, session: &SessionIdentity, placed: Placed) -> Outcome {
        let server = &placed.claim.server;
        if placed.capabilities.has(Feature::Keyed) {
            self.owners.remember(session, server.clone());
        } else if session.needs_owner {
            self.dialer.late(server);
            let causes = vec![(server.clone(), "it serves no keys".into())];
            return Err(ConnectError::Unavailable { causes });
        }
        Ok(placed)
    }

    /// Asks `owner`, and any server that it names in turn.
    async fn follow(&self, session: &SessionIdentity, mut owner: Address) -> Outcome {
        for _ in 0..MOST_OWNERS {
            let answer =
                self.ask(session, &owner).await.and_then(|placed| self.accept(session, placed));
            let Err(error) = answer else { return answer };
            self.owners.forget(session, &owner);
            let cause = match error {
                ConnectError::OwnerUnavailable { owner: next, .. } if next != owner => {
                    owner = next;
                    continue;
                }
                ConnectError::OwnerUnavailable { .. } => {
                    "it has restarted, and its old lease has yet to expire".into()
                }
                ConnectError::Unavailable { causes } => {
                    causes.into_iter().map(|(_, cause)| cause).collect()
                }
                other => return Err(other),
            };
            return Err(ConnectError::OwnerUnavailable { owner, cause });
        }
        Err(redirect(owner))
    }

    async fn ask(&self, session: &SessionIdentity, owner: &Address) -> Outcome {
        let dialer = &self.dialer;
        let claim = {
            let mut roster = dialer.discovery.roster.lock();
            roster.introduce(owner.clone(), Instant::now().into());
            Claim::new(&dialer.discovery.roster, &mut roster, owner.clone())
        };
        let key = session.key.as_deref().cloned();
        let hello = Hello {
            key,
            capabilities: Capabilities::CLIENT,
            ..dialer.hello(session.id, Ask::SEAT_OF_OWNER)
        };
        let patience = LEAST_PATIENCE.max(4 * dialer.route.times.lock().proposal_delay());
        let answer = timeout(patience, dialer.dial(claim, hello, Terms::default())).await;
        let cause = match answer.map(|(.., answer)| answer) {
            Ok(Answer::Seat(seat)) => return seat.keep(session.clone(), &dialer.metrics).await,
            Ok(Answer::Redirect(next)) => return Err(redirect(next)),
            Ok(Answer::Denied(message)) => return Err(ConnectError::Denied(message)),
            Ok(Answer::Full) => "it is full".into(),
            Ok(Answer::AboveCeiling | Answer::Welcome(_)) => "it no longer has the key".into(),
            Ok(Answer::Refused(_, cause) | Answer::Failed(_, cause) | Answer::Unable(cause)) => {
                cause
            }
            Err(_late) => {
                dialer.late(owner);
                format!("silent for {patience:.1?}")
            }
        };
        Err(ConnectError::Unavailable { causes: vec![(owner.clone(), cause)] })
    }
}
