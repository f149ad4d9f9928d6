//! One walk through the candidates for one session: the rounds of a [`Pick`], over the network.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, timeout_at};
use zklb_balance::{Pick, Round};
use zklb_registry::Address;
use zklb_wire::{Ask, Feature, Hello, Origin};

use crate::error::ConnectError;
use crate::placement::Placer;
use crate::placement::applicant::Applicant;
use crate::placement::claim::Claim;
use crate::placement::deadline::Deadline;
use crate::placement::dial::{Answer, Placed, Seat};
use crate::placement::dialer::{Dial, Dialed, Dialer};

/// What a search is for.
pub(crate) enum Purpose {
    /// To open a session.
    Session(Applicant),
    /// Only to take a seat, so that no handler starts while the session still has one.
    Seat(Applicant),
    /// To open a byte stream.
    Stream(Origin),
}

impl Purpose {
    fn applicant(&self) -> Option<&Applicant> {
        match self {
            Self::Session(applicant) | Self::Seat(applicant) => Some(applicant),
            Self::Stream(_) => None,
        }
    }

    fn has_credentials(&self) -> bool {
        self.applicant().is_some_and(|applicant| applicant.credentials.is_some())
    }
}

enum Grant {
    Welcome(Placed),
    Seat(Seat),
    Denied(String),
}

/// Why a search has found no server.
pub(crate) struct Failure {
    pub(crate) error: ConnectError,
    /// Whether a search for any other key would have failed too.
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
    /// This round's dials, and late ones of earlier rounds. A `FuturesUnordered` would wake its own task after each
    /// step, and on a `LocalSet` a wave of such tasks starves all that are woken from other threads.
    /// Each is marked if it asks only for a seat.
    dials: Vec<(Dial, bool)>,
    /// The servers that would not have the session. `None` stands for "full".
    refusals: Vec<(Address, Option<String>)>,
    /// Whether any of those would have had it without credentials.
    met_old_server: bool,
}

impl<'a> Search<'a> {
    pub(crate) fn new(placer: &'a Placer, purpose: &'a Purpose, pick: Pick<Address>) -> Self {
        let dials = Vec::new();
        let refusals = Vec::new();
        Self {
            placer,
            dialer: &placer.dialer,
            purpose,
            pick,
            dials,
            refusals,
            met_old_server: false,
        }
    }

    pub(crate) async fn open(self) -> Result<Placed, Failure> {
        let applicant = self.purpose.applicant();
        let metrics = &self.dialer.metrics;
        let is_general = !self.purpose.has_credentials();
        match self.run().await? {
            Grant::Welcome(placed) => Ok(placed),
            Grant::Seat(seat) => {
                let kept =
                    seat.keep(applicant.cloned().unwrap_or(Applicant::NOBODY), metrics).await;
                // What a server makes of these credentials tells nothing of others.
                kept.map_err(|error| Failure { error, is_general })
            }
            Grant::Denied(message) => Err(ConnectError::Denied(message).into()),
        }
    }

    pub(crate) async fn seat(self) -> Option<Seat> {
        if let Ok(Grant::Seat(seat)) = self.run().await { Some(seat) } else { None }
    }

    async fn run(mut self) -> Result<Grant, Failure> {
        let mut scout = None;
        loop {
            if scout.is_none() && self.needs_scout() {
                scout = self.placer.scouts.lead_or_follow().await?;
            }
            let _turn = self.wait_for_turn().await;
            // With only late servers left, this goes on looking for any that join meanwhile.
            let (awaited, wait) = self.start_round();
            if self.dials.is_empty() {
                let is_general = !self.met_old_server
                    && !self.pick.was_selective(&self.dialer.discovery.roster.lock());
                let error = self.failure(is_general);
                if let Some(scout) = scout.filter(|_| is_general) {
                    scout.fail(&error);
                }
                return Err(Failure { error, is_general });
            }
            if let Some(grant) = self.best_grant(awaited, wait).await {
                // A late answer still teaches the roster. But a late welcome would be a second handler for the
                // session, or a second connection to a program, so such a dial is hung up on.
                let seats = self.dials.into_iter().filter(|(_, asks_for_seat)| *asks_for_seat);
                seats.for_each(|(late, _)| self.dialer.in_background(late));
                return Ok(grant);
            }
        }
    }

    /// A move waits for no scout: its session is well where it is, and its server sets the pace.
    fn needs_scout(&self) -> bool {
        !matches!(self.purpose, Purpose::Seat(_))
            && self.dials.is_empty()
            && !self.dialer.discovery.roster.lock().has_eligible()
    }

    /// Most rounds begin at once. Those that must be few wait for a turn, briefly: every round while the servers
    /// come back from an outage, and those for which the pick [wants one](Pick::wants_turn).
    async fn wait_for_turn(&mut self) -> Option<SemaphorePermit<'a>> {
        let discovery = &self.dialer.discovery;
        let now = Instant::now();
        let (recovering, wants_turn) = {
            let roster = discovery.roster.lock();
            (roster.recovering_until(now.into()), self.pick.wants_turn(&roster))
        };
        if recovering.is_none() && !wants_turn {
            return None;
        }
        let until = recovering.map_or(now + self.dialer.patience.lock().for_seats(), Into::into);
        let turn = timeout_at(until, self.placer.careful_rounds.acquire()).await;
        if turn.is_err() && wants_turn {
            self.pick.forgo_turn();
        }
        let roster = discovery.current();
        let is_needed = wants_turn || roster.recovering_until(Instant::now().into()).is_some();
        self.dialer.probe(roster);
        turn.ok()?.ok().filter(|_| is_needed)
    }

    /// Dials the next round's servers, and tells who they are and how long to wait for them.
    fn start_round(&mut self) -> (Vec<Address>, Duration) {
        let discovery = &self.dialer.discovery;
        let patience = *self.dialer.patience.lock();
        let mut roster = discovery.current();
        let (servers, hello, wait) = match self.pick.next_round(&mut roster, &mut Rng::new()) {
            Some(Round::Checked { server, ceiling }) => {
                (vec![server], self.hello(Ask::Session { ceiling }), patience.for_proposal())
            }
            Some(Round::Seats(servers)) => {
                (servers, self.hello(Ask::ANY_SEAT), patience.for_seats())
            }
            None => return (Vec::new(), patience.for_seats()),
        };
        for server in &servers {
            let claim = Claim::new(&discovery.roster, &mut roster, server.clone());
            let dial = self.dialer.dial(claim, hello.clone(), self.pick.rank());
            self.dials.push((dial, matches!(hello.ask, Ask::Seat { .. })));
        }
        (servers, wait)
    }

    fn hello(&self, ask: Ask) -> Hello {
        match (self.purpose, ask) {
            (Purpose::Session(Applicant { id, state, credentials: None }), Ask::Session { .. }) => {
                Hello { state: state.clone(), ..self.dialer.hello(*id, ask) }
            }
            // Credentials go to the one server whose seat is kept, which has said by then that it takes them.
            (Purpose::Session(Applicant { id, .. }) | Purpose::Seat(Applicant { id, .. }), _) => {
                self.dialer.hello(*id, Ask::Seat { ceiling: ask.ceiling() })
            }
            (Purpose::Stream(origin), _) => {
                Hello { stream: Some(*origin), ..self.dialer.hello(Applicant::NOBODY.id, ask) }
            }
        }
    }

    /// The first welcome, or else the lowest seat once `awaited` have answered or are late.
    async fn best_grant(&mut self, mut awaited: Vec<Address>, wait: Duration) -> Option<Grant> {
        let mut deadline = Deadline::after(wait);
        let mut lowest: Option<Seat> = None;
        while let Some((server, took, answer)) = self.next_answer(&awaited, &mut deadline).await {
            if lowest.is_none() && matches!(answer, Answer::Welcome(_) | Answer::Seat(_)) {
                self.dialer.patience.lock().learn(took);
            }
            awaited.retain(|other| *other != server);
            match answer {
                Answer::Welcome(placed) => return Some(Grant::Welcome(placed)),
                Answer::Denied(message) => return Some(Grant::Denied(message)),
                Answer::Seat(seat)
                    if self.purpose.has_credentials()
                        && !seat.capabilities.has(Feature::Credentials) =>
                {
                    self.met_old_server = true;
                    self.refusals.push((server, Some("it is too old to take credentials".into())));
                }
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
        for late in awaited {
            self.dialer.discovery.roster.lock().avoid(&late, Instant::now().into());
        }
        lowest.map(Grant::Seat)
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
                return None;
            }
        }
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
            ConnectError::NoServers { detail: " have a score for this key from the policy".into() }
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
