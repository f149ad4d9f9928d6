//! Starts dials: those of a search, and probes. A probe asks a server for its count in the background, and no
//! session waits for it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, oneshot};
use tokio::task::{JoinSet, yield_now};
use tokio::time::{Instant, timeout};
use zklb_balance::{Pick, Roster, Round};
use zklb_net::sys::spawn_in;
use zklb_registry::Address;
use zklb_wire::{Ask, Capabilities, Feature, Hello, SessionId};

use super::claim::Claim;
use super::dial::{Answer, Terms, dial};
use super::identity::SessionIdentity;
use super::route::Route;
use super::spares::{self, Permit, Spares};
use crate::builder::Builder;
use crate::discovery::Discovery;
use crate::discovery::filter::Mode;
use crate::discovery::roster::Locked;
use crate::metrics::Metrics;

const PROBES_PER_SEARCH: usize = 3;
/// The most servers of a fixed list that are asked for their counts before its first wave.
const PROBES_PER_WAVE: usize = 128;

pub(crate) type Dial = BoxFuture<'static, Dialed>;
/// The server, the time that the dial took, and its outcome.
pub(crate) type Dialed = (Address, Duration, Answer);

pub(crate) struct Dialer {
    pub(crate) discovery: Discovery,
    pub(crate) metrics: Arc<Metrics>,
    pub(super) route: Arc<Route>,
    surveyed: OnceCell<()>,
    /// Tasks that end with the client. Dials among them still report to the roster.
    background: Mutex<JoinSet<()>>,
}

impl Dialer {
    pub(super) fn new(settings: Builder, mode: Mode) -> Self {
        let (preamble, keeps_spares) = match mode {
            Mode::Streams { preamble, keeps_spares, .. } => (preamble, keeps_spares),
            Mode::Sessions | Mode::Sockets => (None, false),
        };
        let route = Route {
            times: Mutex::default(),
            tls: settings.tls.clone(),
            preamble,
            spares: keeps_spares.then(Spares::default),
            epoch: Instant::now(),
        };
        Self {
            route: route.into(),
            discovery: Discovery::new(settings, mode),
            metrics: Arc::default(),
            surveyed: OnceCell::new(),
            background: Mutex::default(),
        }
    }

    /// Whether any forwarder is far enough to have spare connections.
    pub(crate) fn has_spares(&self) -> bool {
        self.route.spares.as_ref().is_some_and(Spares::exist)
    }

    pub(super) fn uses_tls(&self) -> bool {
        self.route.tls.is_some()
    }

    /// Picks the next round's servers and claims them under one lock, so that the next pick sees these dials.
    /// Also returns the hedge delay, after which they are late.
    pub(super) fn claim_round(
        &self,
        pick: &mut Pick<Address>,
        roster: &mut Locked<'_>,
    ) -> Option<(Round<Claim>, Duration)> {
        let round = pick.next_round(roster, &mut Rng::new())?;
        let times = *self.route.times.lock();
        let delay = match round {
            Round::Checked { .. } => times.proposal_delay(),
            Round::Seats(_) => times.seats_delay(),
        };
        Some((round.map(|server| Claim::new(&self.discovery.roster, roster, server)), delay))
    }

    /// Records that a server has granted a session, a stream or a seat in the time `took`.
    pub(super) fn granted(&self, took: Duration) {
        self.route.times.lock().learn(took);
    }

    /// Records that `server` has not answered within the hedge delay. It is asked last until it answers.
    pub(super) fn late(&self, server: &Address) {
        self.discovery.roster.lock().avoid(server, Instant::now().into());
    }

    /// Waits briefly for recent counts, and sends the probes that are due.
    ///
    /// With spares, that wait would be most of a dial's time. So it is left out if every server checks its picks.
    pub(super) async fn catch_up(&self) {
        let source = self.discovery.source();
        if self.has_spares() && source.has_settings() && !self.discovery.roster.lock().has_plain() {
            source.ask_for_counts();
        } else {
            source.refresh().await;
        }
        self.probe(self.discovery.current());
    }

    /// Probes a few of the servers that are avoided, or whose counts are stale. It releases the lock.
    pub(crate) fn probe(&self, roster: Locked<'_>) {
        for probe in self.probes(roster, PROBES_PER_SEARCH, Roster::next_probe) {
            self.in_background(probe);
        }
    }

    /// A fixed list has no records. So if its first search is part of a wave, the wave begins by asking each server
    /// for its count. That costs two round trips, once. Without it the wave knows no weights and no loads: in the
    /// simulation, 8 processes left a spread of 39 instead of 2 beside a server that was already busy.
    pub(super) async fn survey_fixed_list(&self, is_wave: impl Fn() -> bool) {
        let survey = async || {
            yield_now().await;
            if is_wave() {
                self.probe_all().await;
            }
        };
        if self.discovery.source().is_fixed() {
            self.surveyed.get_or_init(survey).await;
        }
    }

    /// Probes every server. The future ends when all have answered or are late.
    fn probe_all(&self) -> impl Future<Output = ()> + use<> {
        let roster = self.discovery.roster.lock();
        let servers = roster.sessions().map(|(server, ..)| server.clone());
        let mut servers =
            Vec::from_iter(servers.filter(|it| roster.size() > 1 && !roster.is_plain(it)));
        let probes = self.probes(roster, PROBES_PER_WAVE, |_, _| servers.pop());
        // The probes run in the background, so that a late answer still reaches the roster.
        let (done, all_done) = oneshot::channel();
        self.in_background(join_all(probes).map(|_| done.send(())));
        timeout(self.route.times.lock().proposal_delay(), all_done).map(drop)
    }

    fn probes(
        &self,
        mut roster: Locked<'_>,
        most: usize,
        mut next: impl FnMut(&mut Roster<Address>, std::time::Instant) -> Option<Address>,
    ) -> Vec<Dial> {
        let now = Instant::now().into();
        let claim = || {
            let server = next(&mut roster, now)?;
            Some(Claim::new(&self.discovery.roster, &mut roster, server))
        };
        let claims: Vec<_> = std::iter::from_fn(claim).take(most).collect();
        drop(roster);
        claims.into_iter().map(|claim| self.ask_count(claim)).collect()
    }

    pub(crate) fn ask_count(&self, claim: Claim) -> Dial {
        self.dial(claim, self.hello(SessionIdentity::NONE.id, Ask::COUNT), Terms::default())
    }

    pub(super) fn hello(&self, session: SessionId, ask: Ask) -> Hello {
        let heartbeat = self.discovery.settings(|it| it.values.heartbeat);
        let service = self.discovery.service().into();
        let zone = self.discovery.zone.clone().unwrap_or_default();
        Hello {
            session,
            heartbeat,
            ask,
            service,
            zone,
            state: Bytes::new(),
            stream: None,
            capabilities: Default::default(),
            key: None,
        }
    }

    pub(super) fn dial(&self, claim: Claim, hello: Hello, terms: Terms) -> Dial {
        let server = claim.server.clone();
        let is_probe = hello.ask == Ask::COUNT;
        let began = Instant::now();
        let metrics = self.metrics.clone();
        let route = self.route.clone();
        if let Some(spares) = route.spares.as_ref().filter(|_| hello.stream.is_some()) {
            spares.dialling(&server).into_iter().for_each(|permit| self.open_spare(permit));
        }
        Box::pin(async move {
            let answer = dial(claim, hello, terms, &route).await;
            if !is_probe {
                answer.record(&metrics);
            }
            (server, began.elapsed(), answer)
        })
    }

    /// Sees to it that there is a spare connection to each forwarder that new streams may go to, and to no other.
    pub(super) fn review_spares(&self) {
        let Some(spares) = &self.route.spares else { return };
        let roster = self.discovery.roster.lock();
        let forwarders = roster.eligible().filter(|server| !roster.is_plain(server));
        let mut forwarders = Vec::from_iter(forwarders.take(spares::MOST_SERVERS + 1).cloned());
        drop(roster);
        if forwarders.len() > spares::MOST_SERVERS
            || self.discovery.source().retired().is_cancelled()
        {
            forwarders.clear();
        }
        spares.keep_to(forwarders).into_iter().for_each(|permit| self.open_spare(permit));
    }

    fn open_spare(&self, permit: Permit) {
        let capabilities = Capabilities::default().with(Feature::Spare, true);
        let hello = Hello { capabilities, ..self.hello(SessionIdentity::NONE.id, Ask::COUNT) };
        let route = self.route.clone();
        self.in_background(async move {
            if let Some(spares) = &route.spares {
                spares.keep(permit, &route, hello).await;
            }
        });
    }

    pub(crate) fn in_background(&self, task: impl Future + Send + 'static) {
        let mut background = self.background.lock();
        while background.try_join_next().is_some() {}
        spawn_in(&mut background, task.map(drop));
    }
}
