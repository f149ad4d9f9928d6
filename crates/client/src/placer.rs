//! Paces a process's searches for servers: few at once, and few at all while they fail.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use zklb_balance::{Budget, Patience, Pick, turn_limit};
use zklb_log::warn;
use zklb_registry::Address;
use zklb_wire::{Ask, Hello, SessionId};
use zklb_zk::pauses;

use crate::builder::Builder;
use crate::claim::Claim;
use crate::dial::{Answer, Placed, Seat, dial};
use crate::error::ConnectError;
use crate::lookout;
use crate::meters::Meters;
use crate::search::{Purpose, Search};
use crate::shared_roster::Locked;
use crate::view::{Cargo, View};

/// Every seat in flight blurs the counts that the other searches compare.
const SEARCHES_AT_ONCE: u32 = 2;
/// With a lone server nothing is compared, and the limit only spares it a flood of handshakes.
const LONE_SEARCHES_AT_ONCE: u32 = 8;
const PROBES_PER_SEARCH: usize = 3;
/// After a search has failed, the process's other waiting sessions take its word for this long.
const SHARE_FAILURE_FOR: Duration = Duration::from_millis(100);
/// For a hello that opens no session.
pub(crate) const NO_SESSION: SessionId = SessionId::from_bytes([0; 16]);

/// Ends with the server, the time that it took, and its answer.
pub(crate) type Dial = BoxFuture<'static, (Address, Duration, Answer)>;

pub(crate) struct Placer {
    pub(crate) view: View,
    pub(crate) budget: Mutex<Budget>,
    /// Set once the application has asked for a monitor.
    pub(crate) meters: Arc<OnceLock<Meters>>,
    searches: Semaphore,
    /// Cloned by each session that waits for its turn, and so counts them.
    line: Arc<()>,
    pub(crate) patience: Mutex<Patience>,
    obstacle: Mutex<Option<(Instant, ConnectError)>>,
    reported: Mutex<Option<(Instant, ConnectError)>>,
    /// The lookout, and dials that no session waits for. Their answers still teach the roster.
    background: Mutex<JoinSet<()>>,
}

impl Placer {
    pub(crate) fn start(settings: Builder, cargo: Cargo) -> Arc<Self> {
        let placer = Arc::new(Self {
            view: View::new(settings, cargo),
            budget: Mutex::default(),
            meters: Arc::default(),
            searches: Semaphore::new(LONE_SEARCHES_AT_ONCE as usize),
            line: Arc::default(),
            patience: Mutex::default(),
            obstacle: Mutex::default(),
            reported: Mutex::default(),
            background: Mutex::default(),
        });
        placer.background.lock().spawn(lookout::run(Arc::downgrade(&placer)).map(drop));
        placer
    }

    pub(crate) fn connect_timeout(&self) -> Duration {
        self.view.terms(|terms| terms.tuning.connect_timeout)
    }

    pub(crate) fn obstacle(&self) -> Option<ConnectError> {
        self.view.unknown().or_else(|| self.obstacle.lock().clone().map(|(_, error)| error))
    }

    /// A dial that was made outside any search has succeeded, in this time.
    pub(crate) fn succeeded(&self, took: Duration) {
        self.patience.lock().learn(took);
        *self.obstacle.lock() = None;
    }

    /// Searches for the connect timeout at most.
    pub(crate) async fn place_in_time(
        &self,
        purpose: Purpose,
        key: Arc<[u8]>,
    ) -> Result<Placed, ConnectError> {
        let placed = timeout(self.connect_timeout(), self.place(purpose, key)).await;
        placed.map_err(|_| self.obstacle().unwrap_or(ConnectError::TimedOut))
    }

    /// Searches until a server takes the session. Safe to cancel.
    pub(crate) async fn place(&self, purpose: Purpose, key: Arc<[u8]>) -> Placed {
        let (mut pause, mut changes) = (pauses(), self.view.changes());
        let mut news_at = None;
        loop {
            if let Some(placed) = self.attempt(&purpose, &key, news_at).await {
                return placed;
            }
            match &mut changes {
                Some(changes) => {
                    let news = timeout(pause(), changes.changed()).await;
                    news_at = news.is_ok().then(Instant::now);
                }
                None => sleep(pause()).await,
            }
        }
    }

    /// One search, unless another has just failed and there has been no news since it began.
    async fn attempt(
        &self,
        purpose: &Purpose,
        key: &Arc<[u8]>,
        news_at: Option<Instant>,
    ) -> Option<Placed> {
        if self.view.unknown().is_some() {
            return None;
        }
        let turn = self.turn().await;
        if let Some((at, _)) = *self.obstacle.lock()
            && at.elapsed() < SHARE_FAILURE_FOR
            && news_at.is_none_or(|news| news < at)
        {
            return None;
        }
        self.catch_up().await;
        let began = Instant::now();
        let search = Search::new(self, purpose, Pick::new(key.clone())).open();
        let outcome = self.within(turn, search).await;
        *self.obstacle.lock() = outcome.as_ref().err().map(|error| (began, error.clone()));
        outcome.map_err(|error| self.report(error)).ok()
    }

    /// One search for a seat. To find none is no obstacle, since the session still has its server.
    pub(crate) async fn seat(&self, session: SessionId, pick: Pick<Address>) -> Option<Seat> {
        let turn = timeout(pick.longest_wait(), self.turn()).await.ok()?;
        self.catch_up().await;
        self.within(turn, Search::new(self, &Purpose::Seat(session), pick).seat()).await
    }

    /// Plain servers give no seats, so dials to them need not wait for each other.
    async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        let permits = match self.view.roster.lock() {
            roster if roster.is_all_plain() => return None,
            roster if roster.sessions().take(2).count() == 1 => 1,
            _ => LONE_SEARCHES_AT_ONCE / SEARCHES_AT_ONCE,
        };
        let _in_line = self.line.clone();
        self.searches.acquire_many(permits).await.ok()
    }

    /// Runs `search`, and lets the next one begin if it is slow.
    async fn within<T>(
        &self,
        turn: Option<SemaphorePermit<'_>>,
        search: impl Future<Output = T>,
    ) -> T {
        let mut search = pin!(search);
        if turn.is_some()
            && let Ok(outcome) =
                timeout(turn_limit(Arc::strong_count(&self.line)), &mut search).await
        {
            return outcome;
        }
        drop(turn);
        search.await
    }

    pub(crate) async fn catch_up(&self) {
        self.view.refresh().await;
        self.probe(self.view.current());
    }

    /// Logs a new obstacle within a second, and a lasting one once a minute.
    fn report(&self, error: ConnectError) {
        let mut reported = self.reported.lock();
        let gap = |last: &ConnectError| Duration::from_secs(if *last == error { 60 } else { 1 });
        if reported.as_ref().is_none_or(|(at, last)| at.elapsed() >= gap(last)) {
            warn!("{error}; still trying");
            *reported = Some((Instant::now(), error));
        }
    }

    pub(crate) fn probe(&self, mut roster: Locked<'_>) {
        let now = std::time::Instant::now();
        let claim = || {
            roster.next_probe(now).map(|server| Claim::new(&self.view.roster, &mut roster, server))
        };
        let claims: Vec<_> = std::iter::from_fn(claim).take(PROBES_PER_SEARCH).collect();
        drop(roster);
        for claim in claims {
            self.in_background(self.ask_count(claim));
        }
    }

    pub(crate) fn ask_count(&self, claim: Claim) -> Dial {
        self.dial(claim, self.hello(NO_SESSION, Ask::COUNT))
    }

    pub(crate) fn hello(&self, session: SessionId, ask: Ask) -> Hello {
        let heartbeat = self.view.terms(|terms| terms.tuning.heartbeat);
        let (service, zone) =
            (self.view.service().into(), self.view.zone.clone().unwrap_or_default());
        Hello { session, heartbeat, ask, service, zone, state: Bytes::new(), stream: None }
    }

    pub(crate) fn dial(&self, claim: Claim, hello: Hello) -> Dial {
        let (server, ask) = (claim.server.clone(), hello.ask);
        let (began, meters, tls) = (Instant::now(), self.meters.clone(), self.view.tls.clone());
        Box::pin(async move {
            let answer = dial(claim, hello, tls.as_ref()).await;
            if let Some(meters) = meters.get().filter(|_| ask != Ask::COUNT) {
                meters.dialled(&answer);
            }
            (server, began.elapsed(), answer)
        })
    }

    pub(crate) fn in_background(&self, dial: Dial) {
        let mut background = self.background.lock();
        while background.try_join_next().is_some() {}
        background.spawn(dial.map(drop));
    }
}

#[cfg(test)]
mod tests {
    use zklb_balance::Offer;

    use super::*;
    use crate::Client;

    #[tokio::test(start_paused = true)]
    async fn a_move_leaves_a_long_line_before_its_offer_lapses_unless_the_server_drains() {
        let server: Address = "127.0.0.1:1".parse().unwrap();
        let placer = Placer::start(Client::builder(vec![server.clone()]), Cargo::Frames);
        let _ahead = placer.searches.acquire_many(LONE_SEARCHES_AT_ONCE).await.unwrap();
        let gives_up = async |offer| {
            let search = placer.seat(NO_SESSION, Pick::default().leaving(server.clone(), offer));
            timeout(Offer::STANDS_FOR, search).await.is_ok_and(|seat| seat.is_none())
        };
        assert!(gives_up(Offer { level: 250.0, load: 285.5 }).await);
        assert!(!gives_up(Offer::ANYWHERE).await);
    }
}
