//! One search for a server: the rounds of a [`Pick`], carried out over the network.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use zklb_balance::{Pick, Round, Ticket};
use zklb_registry::Address;
use zklb_wire::{Ask, Capabilities, Feature, Hello, Origin};

use crate::error::ConnectError;
use crate::placement::Placer;
use crate::placement::deadline::Deadline;
use crate::placement::dial::{Answer, Placed, Seat, Terms, redirect};
use crate::placement::dialer::{Dial, Dialed, Dialer};
use crate::placement::early_data::EarlyData;
use crate::placement::identity::SessionIdentity;

/// How often a search that is held back after an outage looks for servers that have returned.
const RETURNS_POLL: Duration = Duration::from_millis(50);

/// What a search is for.
pub(crate) enum Purpose {
    /// To open a session.
    Session(SessionIdentity),
    /// To take only a seat, for a move. No handler may start while the session still has one.
    Seat(SessionIdentity),
    /// To open a byte stream.
    Stream(Origin, Option<Arc<EarlyData>>),
}

impl Purpose {
    pub(super) fn identity(&self) -> Option<&SessionIdentity> {
        match self {
            Self::Session(identity) | Self::Seat(identity) => Some(identity),
            Self::Stream(..) => None,
        }
    }

    fn early_data(&self) -> Option<&Arc<EarlyData>> {
        if let Self::Stream(_, early) = self { early.as_ref() } else { None }
    }

    /// Whether a server may have the stream's first bytes, so that no other may be asked.
    pub(super) fn is_committed(&self) -> bool {
        self.early_data().is_some_and(|it| it.is_out())
    }

    /// Whether a server's application may fail this session and no other.
    fn is_particular(&self) -> bool {
        self.identity().is_some_and(|it| it.credentials.is_some() || it.key.is_some())
    }
}

enum Grant {
    Welcome(Placed),
    Seat(Seat),
    /// An answer that holds for every server: a denial, or the name of the key's owner.
    Final(ConnectError),
}

/// Why a search has found no server.
pub(crate) struct Failure {
    pub(crate) error: ConnectError,
    /// Whether any other session's search would have failed too.
    pub(crate) is_general: bool,
}

impl From<ConnectError> for Failure {
    fn from(error: ConnectError) -> Self {
        Self { error, is_general: true }
    }
}

pub(crate) struct Search<'a> {
    placer: &'a Placer,
    dialer: &'a Dialer,
    purpose: &'a Purpose,
    pick: Pick<Address>,
    /// This round's dials, and late ones of earlier rounds, each with whether it asks only for a seat.
    ///
    /// This is no `FuturesUnordered`, which wakes its own task after each step. On a `LocalSet`, a wave of such
    /// tasks starves all that are woken from other threads.
    dials: Vec<(Dial, bool)>,
    /// The servers that did not take the session, each with the cause. `None` stands for "full".
    refusals: Vec<(Address, Option<String>)>,
    /// Whether the last round was picked from the cache file, ahead of ZooKeeper's answer.
    is_guess: bool,
}

impl<'a> Search<'a> {
    pub(crate) fn new(placer: &'a Placer, purpose: &'a Purpose, pick: Pick<Address>) -> Self {
        Self {
            placer,
            dialer: &placer.dialer,
            purpose,
            pick,
            dials: Vec::new(),
            refusals: Vec::new(),
            is_guess: false,
        }
    }

    pub(crate) async fn open(self, hold_until: Option<Instant>) -> Result<Placed, Failure> {
        let identity = self.purpose.identity();
        let metrics = &self.dialer.metrics;
        let is_general = !self.purpose.is_particular();
        match self.run(hold_until).await? {
            Grant::Welcome(placed) => Ok(placed),
            Grant::Seat(seat) => {
                let kept =
                    seat.keep(identity.cloned().unwrap_or(SessionIdentity::NONE), metrics).await;
                // A failure with these credentials or this key says nothing about sessions that have others.
                kept.map_err(|error| Failure { error, is_general })
            }
            Grant::Final(error) => Err(error.into()),
        }
    }

    pub(crate) async fn seat(self) -> Option<Seat> {
        // A session that moves has a server, and waits for no others.
        if let Ok(Grant::Seat(seat)) = self.run(Some(Instant::now())).await {
            Some(seat)
        } else {
            None
        }
    }

    async fn run(mut self, hold_until: Option<Instant>) -> Result<Grant, Failure> {
        let mut leader = None;
        let unused = self.dialer.discovery.is_guessing().then(|| self.pick.clone());
        loop {
            // A guess that has failed shows that the cache file is out of date, or that the counts matter.
            if let Some(unused) = unused.as_ref().filter(|_| self.is_guess) {
                self.dialer.discovery.source().listed().await;
                self.dialer.catch_up().await;
                self.pick = unused.clone();
                self.refusals.clear();
            }
            if leader.is_none() && self.needs_single_flight() {
                leader = self.placer.single_flight.lead_or_follow().await?;
            }
            if leader.is_none() && self.dials.is_empty() {
                self.wait_for_returns(hold_until).await;
            }
            let _turn = self.wait_for_turn().await;
            // When only late servers are left, the round is empty. The loop then waits for those, and sees any
            // server that joins meanwhile.
            let (awaited, wait) = self.start_round();
            if self.dials.is_empty() && !self.is_guess {
                let is_general = !self.pick.was_selective(&self.dialer.discovery.roster.lock());
                let error = self.failure(is_general);
                if let Some(leader) = leader.filter(|_| is_general) {
                    leader.fail(&error);
                }
                return Err(Failure { error, is_general });
            }
            if let Some(grant) = self.best_grant(awaited, wait).await {
                // A late seat is left to report to the roster. But a late welcome would make a second handler for
                // the session, or a second connection to a program, so other late dials are closed.
                let seats = self.dials.into_iter().filter(|(_, asks_for_seat)| *asks_for_seat);
                seats.for_each(|(late, _)| self.dialer.in_background(late));
                return Ok(grant);
            }
            if self.purpose.is_committed() {
                return Err(Failure { error: self.failure(true), is_general: false });
            }
        }
    }

    /// Whether this search should lead or follow a single flight. A move does neither: its session has a server,
    /// which limits the rate of moves.
    fn needs_single_flight(&self) -> bool {
        !matches!(self.purpose, Purpose::Seat(_))
            && self.dials.is_empty()
            && !self.dialer.discovery.roster.lock().has_eligible()
    }

    /// After an outage, waits until the servers that have returned can take this search within their share.
    async fn wait_for_returns(&mut self, hold_until: Option<Instant>) {
        let mut ticket = Ticket::default();
        while hold_until.is_none_or(|until| Instant::now() < until) {
            {
                let mut roster = self.dialer.discovery.current();
                if !roster.should_wait_for_returns(&mut ticket, Instant::now().into()) {
                    return;
                }
                self.dialer.probe(roster);
            }
            sleep(RETURNS_POLL).await;
        }
    }

    /// Most rounds begin at once. Those for which the pick [wants a turn](Pick::wants_turn) wait briefly for one of a
    /// few permits.
    async fn wait_for_turn(&mut self) -> Option<SemaphorePermit<'a>> {
        if !self.pick.wants_turn(&self.dialer.discovery.roster.lock()) {
            return None;
        }
        let wait = self.dialer.route.times.lock().seats_delay();
        let turn = timeout(wait, self.placer.limited_rounds.acquire()).await;
        if turn.is_err() {
            self.pick.missed_turn();
        }
        self.dialer.probe(self.dialer.discovery.current());
        turn.ok()?.ok()
    }

    /// Dials the next round's servers. Returns their addresses and the hedge delay.
    fn start_round(&mut self) -> (Vec<Address>, Duration) {
        self.is_guess = self.dialer.discovery.is_guessing();
        let claimed = self.dialer.claim_round(&mut self.pick, &mut self.dialer.discovery.current());
        let Some((round, delay)) = claimed else {
            return (Vec::new(), self.dialer.route.times.lock().seats_delay());
        };
        let (claims, hello) = match round {
            Round::Checked { server, ceiling } => {
                (vec![server], self.hello(Ask::Session { ceiling }))
            }
            Round::Seats(claims) => (claims, self.hello(Ask::ANY_SEAT)),
        };
        let servers = claims.iter().map(|claim| claim.server.clone()).collect();
        let early = self.purpose.early_data().filter(|_| matches!(hello.ask, Ask::Session { .. }));
        for claim in claims {
            let terms = Terms { wave_position: self.pick.wave_position(), early: early.cloned() };
            let dial = self.dialer.dial(claim, hello.clone(), terms);
            self.dials.push((dial, matches!(hello.ask, Ask::Seat { .. })));
        }
        (servers, delay)
    }

    fn hello(&self, ask: Ask) -> Hello {
        let key = self.purpose.identity().and_then(|it| it.key.as_deref().cloned());
        let hello = match (self.purpose, ask) {
            (
                Purpose::Session(SessionIdentity { id, state, credentials: None, .. }),
                Ask::Session { .. },
            ) => Hello { state: state.clone(), ..self.dialer.hello(*id, ask) },
            // A session with credentials asks for a seat, so that they go only to the server whose seat it keeps.
            (
                Purpose::Session(SessionIdentity { id, .. })
                | Purpose::Seat(SessionIdentity { id, .. }),
                _,
            ) => self.dialer.hello(*id, Ask::Seat { ceiling: ask.ceiling() }),
            (Purpose::Stream(origin, _), _) => {
                Hello { stream: Some(*origin), ..self.dialer.hello(SessionIdentity::NONE.id, ask) }
            }
        };
        let capabilities = match hello.stream {
            Some(_) => hello.capabilities,
            None => Capabilities::CLIENT.with(Feature::Guess, self.is_guess),
        };
        Hello { key, capabilities, ..hello }
    }

    /// Returns the first welcome or denial, or else the lowest seat once all of `awaited` have answered or are late.
    async fn best_grant(&mut self, mut awaited: Vec<Address>, wait: Duration) -> Option<Grant> {
        let mut deadline = Deadline::after(wait);
        let mut lowest: Option<Seat> = None;
        while let Some((server, took, answer)) = self.next_answer(&awaited, &mut deadline).await {
            if lowest.is_none() && matches!(answer, Answer::Welcome(_) | Answer::Seat(_)) {
                self.dialer.granted(took);
            }
            awaited.retain(|other| *other != server);
            match answer {
                Answer::Welcome(placed) => return Some(Grant::Welcome(placed)),
                Answer::Denied(message) => {
                    return Some(Grant::Final(ConnectError::Denied(message)));
                }
                Answer::Redirect(owner) => return Some(Grant::Final(redirect(owner))),
                Answer::Seat(seat) if lowest.as_ref().is_some_and(|low| low.load <= seat.load) => {}
                Answer::Seat(seat) => lowest = Some(seat),
                Answer::AboveCeiling if self.pick.above_ceiling(&server) => {}
                Answer::AboveCeiling => {
                    self.refusals.push((server, Some("it refused a seat".into())))
                }
                Answer::Full => self.refusals.push((server, None)),
                Answer::Refused(_, cause) | Answer::Failed(_, cause) | Answer::Unable(cause) => {
                    self.refusals.push((server, Some(cause)))
                }
            }
            if awaited.is_empty() {
                break;
            }
        }
        self.mark_late(&awaited);
        lowest.map(Grant::Seat)
    }

    /// Has `servers` avoided. Their dials go on beside those of the next round, and so neither may send early data.
    fn mark_late(&self, servers: &[Address]) {
        for server in servers {
            self.dialer.late(server);
            self.purpose.early_data().inspect(|it| it.withhold());
        }
    }

    async fn next_answer(
        &mut self,
        awaited: &[Address],
        deadline: &mut Deadline,
    ) -> Option<Dialed> {
        loop {
            if let Ok(answer) = timeout_at(deadline.at, poll_fn(|cx| self.poll_dials(cx))).await {
                return answer;
            }
            let searches = self.placer.queue.running();
            if !deadline.extend(awaited, searches, &self.dialer.discovery.roster.lock()) {
                break;
            }
        }
        if !self.purpose.is_committed() {
            return None;
        }
        self.mark_late(awaited);
        poll_fn(|cx| self.poll_dials(cx)).await
    }

    fn poll_dials(&mut self, cx: &mut Context<'_>) -> Poll<Option<Dialed>> {
        for (index, (dial, _)) in self.dials.iter_mut().enumerate() {
            if let Poll::Ready(dialed) = dial.poll_unpin(cx) {
                drop(self.dials.remove(index));
                return Poll::Ready(Some(dialed));
            }
        }
        if self.dials.is_empty() { Poll::Ready(None) } else { Poll::Pending }
    }

    fn failure(mut self, is_general: bool) -> ConnectError {
        // A remembered server that failed has been forgotten, and is not worth reporting.
        let listed = self.dialer.discovery.sessions_by_server();
        self.refusals
            .retain(|(server, cause)| cause.is_none() || listed.iter().any(|(s, _)| s == server));
        self.refusals.sort();
        if self.refusals.is_empty() && !is_general {
            ConnectError::NoServers { detail: "have a score for this key from the policy".into() }
        } else if self.refusals.is_empty() {
            self.dialer.discovery.why_empty()
        } else if self.refusals.iter().all(|(_, cause)| cause.is_none()) {
            ConnectError::AllFull
        } else {
            let named = |(server, cause): (_, Option<_>)| (server, cause.unwrap_or("full".into()));
            ConnectError::Unavailable { causes: self.refusals.into_iter().map(named).collect() }
        }
    }
}
