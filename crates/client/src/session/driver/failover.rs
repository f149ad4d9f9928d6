//! Failover: from the loss of a server to the welcome of the next.
//!
//! It does not wait for ZooKeeper, since a closed socket or missed heartbeats tell first. The session keeps its id, and
//! each request keeps its own. The search begins at once, unless so many other processes have lost the same server that
//! the rest could not take them all together. It goes on for as long as the session is open.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use zklb_balance::failover_jitter;
use zklb_net::Backoff;
use zklb_registry::Address;

use super::state::{Connection, Outage, State, Step};
use super::{Driver, SessionStatus};
use crate::error::{CallError, ConnectError, Loss};
use crate::metrics::Metric;
use crate::placement::OwnError;
use crate::placement::claim::Claim;
use crate::placement::queue::Priority;
use crate::placement::search::Purpose;
use crate::session::events::Event;

/// A session that keeps losing servers sooner than this backs off between them.
const SETTLED_AFTER: Duration = Duration::from_secs(1);

/// Slows down a session that loses one server after another.
pub(super) struct Flapping {
    connected_at: Instant,
    /// Set from a loss that came too soon until one that does not.
    backoff: Option<Backoff>,
}

impl Flapping {
    pub(super) fn new() -> Self {
        Self { connected_at: Instant::now(), backoff: None }
    }

    /// The extra pause before the next search: none after a settled connection, a drain or the first quick loss,
    /// and growing after that.
    fn pause(&mut self, cause: &Loss) -> Duration {
        match &mut self.backoff {
            _ if self.connected_at.elapsed() >= SETTLED_AFTER => self.backoff = None,
            None => self.backoff = Some(Backoff::default()),
            Some(_) if *cause == Loss::Drained => {}
            Some(backoff) => return backoff.next_pause(),
        }
        Duration::ZERO
    }
}

impl Driver {
    /// Hangs up, takes back the requests that have no reply, and begins the search for another server.
    pub(super) fn lose_server(&mut self, connection: Connection, cause: Loss) -> Step {
        let claim = if let Loss::Drained | Loss::Dismissed(_) = cause {
            self.after_goodbye(connection)
        } else {
            self.calls.requeue_unanswered(connection.placed.link.bytes_written());
            connection.placed.claim
        };
        self.fail_over(claim, cause)
    }

    /// Reports the loss of the server in `claim`, and begins the search for another.
    pub(super) fn fail_over(&mut self, claim: Claim, cause: Loss) -> Step {
        let noticed = Instant::now();
        self.retry(noticed);

        let lost = claim.server.clone();
        self.status.send_replace(SessionStatus::Reconnecting);
        self.events.emit(Event::Lost { server: lost.clone(), cause: cause.clone() });
        drop(claim);

        let mut roster = self.placer.discovery().roster.lock();
        // A server that merely closed the connection is not avoided. The fault may be ours, and if the server is dead
        // it refuses the next dial at once.
        if matches!(cause, Loss::Silent(_) | Loss::Drained) {
            roster.avoid(&lost, noticed.into());
        }
        let others_per_server = roster.others(&lost) / (roster.size().max(2) - 1) as u32;
        let delay =
            failover_jitter(others_per_server, &mut Rng::new()) + self.flapping.pause(&cause);
        drop(roster);
        self.placer.owners.forget(&self.identity, &lost);
        self.reconnect(lost, Some(cause), delay)
    }

    /// Goes to the new `owner` of the session's key. The old one has answered every request that it has run.
    pub(super) fn follow_key(&mut self, connection: Connection, owner: Address) -> Step {
        let old = self.after_goodbye(connection).server.clone();
        self.retry(Instant::now());
        self.placer.owners.remember(&self.identity, owner);
        self.reconnect(old, None, Duration::ZERO)
    }

    fn reconnect(&self, lost: Address, cause: Option<Loss>, delay: Duration) -> Step {
        let noticed = Instant::now();
        let placer = self.placer.clone();
        let pick = self.affinity.pick().after_losing(lost.clone());
        let purpose = Purpose::Session(self.identity.clone());
        let last_error = Arc::<OwnError>::default();
        let own = last_error.clone();
        let search = Box::pin(async move {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            placer.place(purpose, pick, (Priority::Failover, None), &own).await
        });
        let connect_timeout = Box::pin(sleep(self.placer.connect_timeout()));
        Step::Next(State::Reconnecting(
            Outage { lost, cause, noticed, search, last_error, connect_timeout }.into(),
        ))
    }

    /// Searches until it succeeds, is denied, or the application is done. After the connect timeout, waiting calls fail
    /// whenever searches do. No call fails only because the search is queued behind those of other sessions.
    pub(super) fn reconnecting(&mut self, mut outage: Box<Outage>, cx: &mut Context<'_>) -> Step {
        if self.poll_closed(cx).is_ready() {
            return Step::Closed;
        }
        if self.events.poll_room(cx).is_ready()
            && let Poll::Ready(placed) = outage.search.poll_unpin(cx)
        {
            let Outage { lost: from, cause, noticed, .. } = *outage;
            let placed = match placed {
                Ok(placed) => placed,
                Err(ConnectError::Denied(message)) => return self.end(CallError::Denied(message)),
                Err(other) => return self.end(CallError::Unavailable(other)),
            };
            let Some(cause) = cause else {
                self.placer.metrics().record(Metric::Moved);
                return self.switch_to(placed, |to| Event::Moved { from, to });
            };
            let silence = if let Loss::Silent(silence) = cause { silence } else { Duration::ZERO };
            let after = silence + noticed.elapsed();
            self.flapping.connected_at = Instant::now();
            self.placer.metrics().record(Metric::Resumed(&cause, after));
            return self.switch_to(placed, |to| Event::Resumed { from, to, cause, after });
        }
        if outage.connect_timeout.poll_unpin(cx).is_ready()
            && let Some(last_error) = self.placer.last_error_for(&outage.last_error)
        {
            self.calls.fail_waiting(&CallError::Unavailable(last_error));
        }
        if self.poll_closed(cx).is_ready() {
            Step::Closed
        } else {
            Step::Wait(State::Reconnecting(outage))
        }
    }
}
