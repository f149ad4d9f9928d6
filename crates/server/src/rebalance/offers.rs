//! Carrying out a plan: making offers to one connection after another at a limited rate, and collecting the answers.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use zklb_balance::{Answers, Offer, Plan};
use zklb_registry::Protocol;

use crate::state::State;
use crate::state::metrics::{Event, OfferOutcome};
use crate::state::offer::{Movable, Progress};

/// The most offers that may await an answer, unless the server is stopping.
const MAX_OPEN: usize = 512;
/// If this many clients find no seat before any has found one, the rest are not asked. A server that is stopping asks
/// them all, since it has no later chance.
const MAX_NO_SEAT: u32 = 32;
/// How often answers are collected. This also bounds the burst with which late offers catch up.
const TICK: Duration = Duration::from_millis(10);

pub(crate) struct Offers<'a> {
    state: &'a State,
    /// The offers that await an answer, each with its time and the number of connections that it is for.
    open: Vec<(Arc<dyn Movable>, Instant, u32)>,
    /// The connections of all those together.
    offered: u32,
    answers: Answers,
    asked: u32,
    next_at: Instant,
}

impl<'a> Offers<'a> {
    pub(crate) fn new(state: &'a State) -> Self {
        Self {
            state,
            open: Vec::new(),
            offered: 0,
            answers: Answers::default(),
            asked: 0,
            next_at: Instant::now(),
        }
    }

    /// Makes offers until the plan is met or each connection has had one, and waits for their answers. An offer that
    /// finds no seat is not replaced by another. Safe to cancel.
    pub(crate) async fn execute(&mut self, plan: Plan, rate: f64) {
        let gap = Duration::from_secs_f64(rate.recip());
        let State { table, counter, work, config, .. } = self.state;
        let mut round: Box<dyn Iterator<Item = _> + Send> =
            match (plan.trim, plan.offer(counter.count())) {
                (Some(trim), Some(offer)) => Box::new(table.choose(trim, offer).into_iter()),
                (Some(_), None) => return,
                _ if config.protocol == Protocol::Framed && !work.is_wanted() => {
                    Box::new(table.round())
                }
                _ => Box::new(table.in_shedding_order()),
            };
        let must_ask_all = self.state.directives().borrow().stop.is_some();
        self.next_at = self.next_at.min(Instant::now() + gap);
        let mut collect_at = Instant::now();
        loop {
            if self.next_at > Instant::now() {
                sleep_until(self.next_at).await;
            }
            // Answers are collected before the count is read. A session that is just leaving can then be subtracted
            // twice, but is never missed.
            if self.open.len() < MAX_OPEN || Instant::now() >= collect_at {
                self.collect();
                collect_at = Instant::now() + TICK;
            }
            let mut own = self.state.counter.status().count;
            let offered = self.offered + self.answers.no_seat;
            own.connections = own.connections.saturating_sub(offered);

            let is_worth_asking = self.answers.moved > 0 || self.answers.no_seat < MAX_NO_SEAT;
            let may_ask = must_ask_all || is_worth_asking && self.open.len() < MAX_OPEN;
            let offer = plan.offer(own).filter(|_| may_ask);
            let ask = |offer| round.find(|it| plan.is_served_by(it.size(), own) && it.offer(offer));
            match offer.and_then(ask) {
                Some(session) => {
                    let size = session.size();
                    self.open.push((session, Instant::now(), size));
                    self.offered += size;
                    self.asked = self.asked.saturating_add(size);
                    self.next_at = self.next_at.max(Instant::now() - TICK) + gap * size;
                }
                None if self.open.is_empty() => return,
                None => sleep(TICK).await,
            }
        }
    }

    /// The answers since the last call.
    pub(crate) fn take_answers(&mut self) -> Answers {
        self.collect();
        mem::take(&mut self.answers)
    }

    /// How many offers have been made since the last call.
    pub(crate) fn take_asked(&mut self) -> u32 {
        mem::take(&mut self.asked)
    }

    /// Waits until each offer has been answered or has expired.
    pub(crate) async fn await_answers(&mut self) {
        while !self.open.is_empty() {
            sleep(TICK).await;
            self.collect();
        }
    }

    fn collect(&mut self) {
        let answers = &mut self.answers;
        let now = Instant::now();
        self.open.retain(|(session, offered_at, size)| {
            let (count, outcome) = match session.progress() {
                Progress::Open if now - *offered_at < Offer::STANDS_FOR => return true,
                Progress::Open => {
                    session.expire();
                    (&mut answers.unwilling, OfferOutcome::Unanswered)
                }
                Progress::Declined { bound: true } => (&mut answers.unwilling, OfferOutcome::Bound),
                Progress::Declined { bound: false } => (&mut answers.no_seat, OfferOutcome::NoSeat),
                Progress::Moved => (&mut answers.moved, OfferOutcome::Moved),
                Progress::Closed | Progress::Unasked => return false,
            };
            *count += size;
            self.state.metrics.record(Event::Offered(outcome));
            false
        });
        self.offered = self.open.iter().map(|(.., size)| size).sum();
    }
}
