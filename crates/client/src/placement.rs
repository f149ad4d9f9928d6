//! Finds a server for a session or a stream. The decisions are [`zklb_balance`]'s, and this module does their I/O.
//!
//! 1. A [`Placer`] lets a search begin when there is room in the [queue]. Usually there is, so all of a process's
//!    searches run at once, as a wave.
//! 2. The [search] asks a [`Pick`] for a round of servers, and takes a [claim] on each, so that the next pick counts
//!    it.
//! 3. Each [dial] connects and says hello, and tells the roster what it finds out.
//! 4. The search takes the first welcome or the lowest seat. If it gets neither, or the answers are
//!    [late](deadline), it begins the next round. Late dials go on meanwhile, as hedged requests do.
//! 5. When the pick has no server left, the search has failed. Its error is the **last error** that callers report,
//!    and the placer tries again after a backoff, or at once when the list changes.
//!
//! A server may answer that another owns the session's key. The placer then asks that [owner], with no search.
//!
//! While searches fail, few are made: see [`single_flight`] and [`SHARE_FAILURE_FOR`]. A listener makes the first
//! round on its own thread, through [direct]. To far forwarders it keeps [spares], and sends [early_data].

pub(crate) mod claim;
mod deadline;
pub(crate) mod dial;
mod dialer;
pub(crate) mod direct;
pub(crate) mod early_data;
pub(crate) mod identity;
mod owner;
pub(crate) mod queue;
mod refresh;
mod route;
pub(crate) mod search;
mod single_flight;
mod spares;
mod stopwatch;
mod stream_hello;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};
use zklb_balance::Pick;
use zklb_log::warn;
use zklb_net::Backoff;
use zklb_registry::Address;
use zklb_wire::Origin;

use self::dial::{Placed, Seat};
use self::dialer::Dialer;
use self::identity::SessionIdentity;
use self::owner::Owners;
use self::queue::{Priority, SearchQueue, Turn, wave_size};
use self::search::{Failure, Purpose, Search};
use self::single_flight::SingleFlight;
use crate::builder::Builder;
use crate::discovery::Discovery;
use crate::discovery::filter::Mode;
use crate::error::ConnectError;
use crate::metrics::Metrics;

/// After a search has failed, the process's other waiting sessions reuse its error for this long, and do not dial.
const SHARE_FAILURE_FOR: Duration = Duration::from_millis(100);
/// A search that has less than this left of its connect timeout is not held back for servers that may return.
const TIME_TO_CONNECT: Duration = Duration::from_secs(1);
/// How many rounds run at once, of those that [wait for a turn](Pick::wants_turn). Every seat in flight counts as
/// load, and so blurs the counts that other searches compare.
const LIMITED_ROUNDS: usize = 2;

/// Why one session's latest search failed, if the cause is peculiar to it: its key or its credentials.
pub(crate) type OwnError = Mutex<Option<ConnectError>>;

/// The core that a [`Client`](crate::Client) and a [`Connector`](crate::Connector) share.
pub(crate) struct Placer {
    pub(crate) dialer: Arc<Dialer>,
    pub(crate) owners: Owners,
    queue: SearchQueue,
    single_flight: SingleFlight,
    limited_rounds: Semaphore,
    /// The failure of the latest search if it holds for every key, and when that search began.
    last_error: Mutex<Option<(Instant, ConnectError)>>,
    /// The latest failure to be logged, and when it was.
    reported: Mutex<Option<(Instant, ConnectError)>>,
}

impl Placer {
    pub(crate) fn start(settings: Builder, mode: Mode) -> Arc<Self> {
        let dialer = Arc::new(Dialer::new(settings, mode));
        dialer.in_background(refresh::run(Arc::downgrade(&dialer)));
        Arc::new(Self {
            dialer,
            owners: Owners::default(),
            queue: SearchQueue::default(),
            single_flight: SingleFlight::default(),
            limited_rounds: Semaphore::new(LIMITED_ROUNDS),
            last_error: Mutex::default(),
            reported: Mutex::default(),
        })
    }

    pub(crate) fn discovery(&self) -> &Discovery {
        &self.dialer.discovery
    }

    pub(crate) fn metrics(&self) -> &Arc<Metrics> {
        &self.dialer.metrics
    }

    pub(crate) fn connect_timeout(&self) -> Duration {
        self.discovery().settings(|it| it.values.connect_timeout)
    }

    /// Why the latest search failed, unless one has succeeded since.
    pub(crate) fn last_error(&self) -> Option<ConnectError> {
        self.discovery()
            .source()
            .why_unknown()
            .or_else(|| self.last_error.lock().clone().map(|(_, error)| error))
    }

    /// Why one session has no server: its `own` last error, or else the one that holds for all.
    pub(crate) fn last_error_for(&self, own: &OwnError) -> Option<ConnectError> {
        own.lock().clone().or_else(|| self.last_error())
    }

    /// A time within which no server can answer, to judge by the handshakes so far.
    pub(crate) fn soonest_answer(&self) -> Duration {
        self.dialer.route.times.lock().soonest_answer()
    }

    /// Searches for a new session or stream, for the connect timeout at most.
    pub(crate) async fn place_in_time(
        &self,
        purpose: Purpose,
        key: Arc<[u8]>,
    ) -> Result<Placed, ConnectError> {
        // Boxed, or every task that has once connected would keep room for a search.
        let search = Box::pin(async {
            let own = OwnError::default();
            let limit = self.connect_timeout();
            let hold_until = Instant::now().checked_add(limit.saturating_sub(TIME_TO_CONNECT));
            let search = self.place(purpose, Pick::new(key), (Priority::New, hold_until), &own);
            let placed = timeout(limit, search).await;
            placed.map_err(|_| self.last_error_for(&own).unwrap_or(ConnectError::TimedOut))?
        });
        search.await
    }

    /// Searches until a server takes the session or denies it. Safe to cancel.
    ///
    /// After an outage, the search may be held back while servers return, but not beyond any `hold_until`.
    pub(crate) async fn place(
        &self,
        purpose: Purpose,
        pick: Pick<Address>,
        (priority, hold_until): (Priority, Option<Instant>),
        own: &OwnError,
    ) -> Result<Placed, ConnectError> {
        let mut backoff = Backoff::default();
        let mut changes = self.discovery().source().list_changes();
        let mut list_changed_at = None;
        if let Some(outcome) = self.ask_last_owner(&purpose).await {
            return outcome;
        }
        loop {
            let found =
                self.attempt(&purpose, &pick, (priority, hold_until), list_changed_at, own).await;
            if let Some(found) = found
                && let Some(outcome) = self.reach_owner(&purpose, found, own).await
            {
                return outcome;
            }
            list_changed_at =
                timeout(backoff.next_pause(), changes.next()).await.is_ok().then(Instant::now);
        }
    }

    /// Makes one search, unless another has just failed and the list has not changed since that began. `None` means
    /// that the caller should try again.
    async fn attempt(
        &self,
        purpose: &Purpose,
        pick: &Pick<Address>,
        (priority, hold_until): (Priority, Option<Instant>),
        list_changed_at: Option<Instant>,
        own: &OwnError,
    ) -> Option<Result<Placed, ConnectError>> {
        if self.discovery().source().why_unknown().is_some() && !self.discovery().is_guessing() {
            return None;
        }
        let _turn = self.turn(priority).await?;
        if let Some((at, _)) = *self.last_error.lock()
            && at.elapsed() < SHARE_FAILURE_FOR
            && list_changed_at.is_none_or(|changed| changed < at)
        {
            return None;
        }
        self.dialer.survey_fixed_list(|| self.queue.running() > 1).await;
        self.dialer.catch_up().await;
        let began = Instant::now();
        // Boxed, so that a session that waits in the queue is small.
        let outcome = Box::pin(Search::new(self, purpose, pick.clone()).open(hold_until)).await;
        let Failure { error, is_general } = match outcome {
            Ok(_)
            | Err(Failure {
                error: ConnectError::Denied(_) | ConnectError::OwnerUnavailable { .. },
                ..
            }) => {
                *self.last_error.lock() = None;
                return Some(outcome.map_err(|failure| failure.error));
            }
            Err(failure) if purpose.is_committed() => return Some(Err(failure.error)),
            Err(failure) => failure,
        };
        *own.lock() = (!is_general).then(|| error.clone());
        if is_general {
            *self.last_error.lock() = Some((began, error.clone()));
        }
        self.report(error);
        None
    }

    /// Makes one search for a stream, for a caller that decides by itself when to try again.
    pub(crate) async fn place_once(
        &self,
        origin: Origin,
        pick: Pick<Address>,
    ) -> Result<Placed, ConnectError> {
        let _turn = self.turn(Priority::New).await.ok_or(ConnectError::TimedOut)?;
        self.dialer.catch_up().await;
        let purpose = Purpose::Stream(origin, None);
        let search = Search::new(self, &purpose, pick).open(Some(Instant::now()));
        Box::pin(search).await.map_err(|failure| failure.error)
    }

    /// Makes one search for a seat, for a move. A failure is not recorded as the last error, since the session still
    /// has its server.
    pub(crate) async fn seat(
        &self,
        identity: SessionIdentity,
        pick: Pick<Address>,
    ) -> Option<Seat> {
        let priority = if pick.must_leave() { Priority::Drain } else { Priority::Rebalance };
        let _turn = timeout(pick.longest_wait(), self.turn(priority)).await.ok()??;
        self.dialer.catch_up().await;
        Search::new(self, &Purpose::Seat(identity), pick).seat().await
    }

    async fn turn(&self, priority: Priority) -> Option<Turn> {
        let servers = self.discovery().roster.lock().size();
        self.queue.turn(priority, wave_size(servers, self.dialer.uses_tls())).await
    }

    /// Logs a new error within a second, and a lasting one once a minute.
    fn report(&self, error: ConnectError) {
        let mut reported = self.reported.lock();
        let gap = |last: &ConnectError| Duration::from_secs(if *last == error { 60 } else { 1 });
        if reported.as_ref().is_none_or(|(at, last)| at.elapsed() >= gap(last)) {
            warn!("{error}; still trying");
            *reported = Some((Instant::now(), error));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use zklb_balance::Offer;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_move_leaves_a_long_queue_before_its_offer_lapses_unless_the_server_drains() {
        let server: Address = "127.0.0.1:1".parse().unwrap();
        let placer = Placer::start(Builder::new(vec![server.clone()].into()), Mode::Sessions);
        let mut ahead = Vec::new();
        while let Some(turn) = tokio::task::unconstrained(placer.turn(Priority::New)).now_or_never()
        {
            ahead.push(turn);
        }
        let gives_up = async |offer| {
            let search =
                placer.seat(SessionIdentity::NONE, Pick::default().leaving(server.clone(), offer));
            timeout(Offer::STANDS_FOR, search).await.is_ok_and(|seat| seat.is_none())
        };
        assert!(gives_up(Offer { level: 250.0, load: 285.5 }).await);
        assert!(!gives_up(Offer::ANYWHERE).await);
    }
}
