//! The movable streams that one process has to one server, and which of them to ask next. This does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;
use zklb_balance::{Holding, Offer, Usage, in_shedding_order};
use zklb_protocols::Urgency;
use zklb_registry::{Departures, MeasuredWork, Shed};

use super::signal::Signal;

/// How often the streams that have been asked are looked at, and a drain looks again for streams that can be asked.
const TICK: Duration = Duration::from_millis(100);
/// How far the pace of moves can catch up in a burst, after a timer has come late.
const CATCH_UP: Duration = Duration::from_millis(10);
/// A stream that is still open so long after its goodbye is finishing a long call. Most close well before.
const FINISHING_AFTER: Duration = Duration::from_secs(2);
/// For how long a round is reported after it has ended, which gives its observer time to read that.
const REPORTED_FOR: Duration = Duration::from_secs(10);

/// What is wanted of the streams to one server.
#[derive(Clone, Copy)]
pub(super) enum Demand {
    /// The server is listed, and none of its streams need leave.
    None,
    /// The server is not listed. Requests that have been made stand, and no more are made.
    Unknown,
    /// The server drains, but no other could take its clients at present.
    Blocked,
    /// The given number of streams should leave over all listeners, to level the load.
    Round(Shed, u32),
    /// All should leave, at the server's pace.
    Drain(Shed),
    /// All should leave at once, because this process is stopping.
    Stop(Urgency),
}

/// What one [step](ServerStreams::advance) has done.
#[derive(Default)]
pub(super) struct Progress {
    /// How many streams have been asked to leave in order to level the load.
    pub(super) asked_for_balance: u32,
    /// How many streams have ceased to be load.
    pub(super) newly_finishing: usize,
    /// How many streams have been asked in a round that has just ended, if any were.
    pub(super) completed_round: Option<u32>,
    /// When the next step is due.
    pub(super) next_at: Option<Instant>,
}

impl Progress {
    fn wake_by(&mut self, at: Instant) {
        self.next_at = Some(self.next_at.map_or(at, |earlier| earlier.min(at)));
    }
}

/// Each stream is in one of the three maps, under its number.
#[derive(Default)]
pub(super) struct ServerStreams {
    staying: BTreeMap<u64, Arc<Signal>>,
    leaving: BTreeMap<u64, Request>,
    finishing: BTreeMap<u64, Arc<Signal>>,
    /// The last round or drain, which is remembered so that it is not carried out twice.
    batch: Option<Batch>,
    /// When the streams that are leaving are next looked at.
    check_at: Option<Instant>,
}

struct Request {
    signal: Arc<Signal>,
    made_at: Instant,
    is_for_drain: bool,
}

/// This process's part of a round or a drain.
struct Batch {
    round: u64,
    /// The streams that have yet to be tried, the next one last.
    queue: Vec<u64>,
    /// How many are to be asked.
    quota: u32,
    asked: u32,
    interval: Duration,
    next_at: Instant,
    /// Set once it is over, and cleared once it need no longer be reported.
    ended_at: Option<Instant>,
}

impl ServerStreams {
    pub(super) fn is_empty(&self) -> bool {
        self.staying.is_empty() && self.leaving.is_empty() && self.finishing.is_empty()
    }

    /// Whether the server has lately asked for moves, so that a new stream may change what is due.
    pub(super) fn may_be_overlooked(&self) -> bool {
        self.batch.as_ref().is_some_and(|batch| batch.ended_at.is_none() || self.is_empty())
    }

    pub(super) fn insert(&mut self, number: u64, signal: Arc<Signal>, now: Instant) {
        if signal.request().is_some() {
            self.leaving.insert(number, Request { signal, made_at: now, is_for_drain: false });
        } else {
            self.staying.insert(number, signal);
        }
    }

    /// Returns whether the stream was still load.
    pub(super) fn remove(&mut self, number: u64) -> bool {
        self.staying.remove(&number);
        self.leaving.remove(&number);
        self.finishing.remove(&number).is_none()
    }

    /// What the server's observer must know, if anything. `znode` is the name of its record.
    pub(super) fn report(&self, znode: &str) -> Option<Departures> {
        let (round, asked) = self.batch.as_ref().map_or((0, 0), |batch| (batch.round, batch.asked));
        let leaving = self.leaving.len() as u32;
        let finishing = self.finishing.len() as u32;
        (asked > 0 || leaving > 0 || finishing > 0).then(|| Departures {
            server: znode.into(),
            round,
            asked,
            leaving,
            finishing,
        })
    }

    /// The work of the streams that have not been asked to leave, if there are any.
    pub(super) fn measure(&self, znode: &str, now: Instant) -> Option<MeasuredWork> {
        let activities = || self.staying.values().map(|signal| &signal.activity);
        Some(MeasuredWork {
            server: znode.into(),
            unit: activities().next()?.unit(),
            connections: self.staying.len() as u32,
            rates: activities().map(|it| it.work(now.into())).sum(),
        })
    }

    /// Asks the streams whose time has come, and follows up on those that have been asked.
    pub(super) fn advance(&mut self, demand: Demand, now: Instant, rng: &mut Rng) -> Progress {
        let mut progress = Progress::default();
        // This comes first, so that a stream whose request has lapsed is among those that a drain asks again.
        if self.check_at.is_none_or(|at| at <= now) {
            self.follow_up(demand, now, &mut progress);
        }
        match demand {
            Demand::Round(shed, count) => {
                self.begin(shed, |holding, rng| holding.part_of(count, rng), now, rng);
                self.ask_in_turn(shed.urgency, false, now, &mut progress);
            }
            Demand::Drain(shed) => {
                self.begin(shed, |_, _| u32::MAX, now, rng);
                self.keep_pace_of_drain(shed, now);
                self.ask_in_turn(shed.urgency, true, now, &mut progress);
            }
            Demand::Stop(urgency) => self.ask_all(urgency, now, &mut progress),
            Demand::None | Demand::Unknown | Demand::Blocked => {}
        }
        self.forget_old_batch(demand, now, &mut progress);
        if !self.leaving.is_empty() {
            progress.wake_by(*self.check_at.get_or_insert(now + TICK));
        }
        progress
    }

    /// Starts on this process's part of `shed`, unless it has already.
    fn begin(
        &mut self,
        shed: Shed,
        quota: impl Fn(Holding, &mut Rng) -> u32,
        now: Instant,
        rng: &mut Rng,
    ) {
        if self.batch.as_ref().is_some_and(|batch| batch.round == shed.round) {
            return;
        }
        let holding = Holding { own: self.staying.len() as u32, total: shed.of };
        let (queue, quota) = match shed.work {
            Some(work) => {
                let can_move = |number: &u64| {
                    self.staying.get(number).is_some_and(|it| it.can_leave(shed.urgency, true, now))
                };
                let mut chosen =
                    work.trim().choose(usages(&self.staying, now), work.of.into(), can_move, rng);
                let most = u64::from(shed.count.unwrap_or(0)) * u64::from(holding.own);
                chosen.truncate(most.div_ceil(shed.of.max(1).into()) as usize);
                let quota = chosen.len() as u32;
                (chosen, quota)
            }
            None => match quota(holding, rng) {
                0 => (Vec::new(), 0),
                quota => (queue_of(&self.staying, now), quota),
            },
        };
        // In a round, the part is spread over the time that the whole round takes.
        let pace = shed.count.map_or(holding, |count| Holding { own: quota, total: count });
        let interval = pace.interval(shed.interval());
        self.batch = Some(Batch {
            round: shed.round,
            queue,
            quota,
            asked: 0,
            interval,
            // Listeners start at random moments, or they would all move their first stream together.
            next_at: now + interval.mul_f64(rng.f64()),
            ended_at: None,
        });
    }

    /// Speeds a drain up if streams have been added since it began, as when they are taken over from a predecessor.
    fn keep_pace_of_drain(&mut self, shed: Shed, now: Instant) {
        let Some(batch) = &mut self.batch else { return };
        let holding = Holding { own: self.staying.len() as u32, total: shed.of };
        batch.interval = batch.interval.min(holding.interval(shed.interval()));
        batch.next_at = batch.next_at.min(now + batch.interval.max(TICK));
    }

    fn ask_in_turn(
        &mut self,
        urgency: Urgency,
        is_for_drain: bool,
        now: Instant,
        progress: &mut Progress,
    ) {
        let Some(batch) = &mut self.batch else { return };
        if is_for_drain {
            batch.ended_at = None;
            // A stream that could not be asked before may have become ready.
            if batch.queue.is_empty() && batch.next_at <= now {
                batch.queue = queue_of(&self.staying, now);
            }
        }
        while batch.ended_at.is_none() && batch.next_at <= now {
            let Some(number) = batch.queue.pop() else { break };
            if let Some(signal) = self.staying.get(&number)
                && signal.ask(urgency, true, now)
            {
                self.leaving
                    .insert(number, Request { signal: signal.clone(), made_at: now, is_for_drain });
                self.staying.remove(&number);
                batch.asked += 1;
                progress.asked_for_balance += u32::from(!is_for_drain);
                batch.next_at = batch.next_at.max(now - CATCH_UP) + batch.interval;
                if batch.asked >= batch.quota {
                    batch.queue = Vec::new();
                }
            }
        }
        if is_for_drain && batch.queue.is_empty() && batch.next_at <= now {
            batch.next_at = now + TICK;
        }
        if !batch.queue.is_empty() || is_for_drain && !self.staying.is_empty() {
            progress.wake_by(batch.next_at);
        } else if !is_for_drain && batch.ended_at.is_none() {
            batch.ended_at = Some(now);
            progress.completed_round = Some(batch.asked).filter(|asked| *asked > 0);
        }
    }

    fn ask_all(&mut self, urgency: Urgency, now: Instant, progress: &mut Progress) {
        for (number, signal) in
            self.staying.extract_if(.., |_, signal| signal.ask(urgency, false, now))
        {
            self.leaving.insert(number, Request { signal, made_at: now, is_for_drain: true });
        }
        if !self.staying.is_empty() {
            progress.wake_by(now + TICK);
        }
    }

    /// Ends a batch that is no longer wanted, and stops reporting one that has been over for long.
    fn forget_old_batch(&mut self, demand: Demand, now: Instant, progress: &mut Progress) {
        let Some(batch) = &mut self.batch else { return };
        if !matches!(demand, Demand::Round(..) | Demand::Drain(_)) {
            batch.queue = Vec::new();
            batch.ended_at.get_or_insert(now);
        }
        match batch.ended_at.filter(|_| batch.asked > 0).map(|at| at + REPORTED_FOR) {
            Some(until) if until <= now => batch.asked = 0,
            Some(until) => progress.wake_by(until),
            None => {}
        }
    }

    /// Sorts out the streams that have been asked and are still open.
    fn follow_up(&mut self, demand: Demand, now: Instant, progress: &mut Progress) {
        let urgency = match demand {
            Demand::Drain(Shed { urgency, .. }) | Demand::Stop(urgency) => Some(urgency),
            _ => None,
        };
        self.leaving.retain(|&number, Request { signal, made_at, is_for_drain }| {
            *is_for_drain |= urgency.is_some();
            urgency.inspect(|urgency| signal.escalate(*urgency));
            let has_lapsed = match demand {
                Demand::Drain(_) | Demand::Stop(_) | Demand::Unknown => false,
                Demand::None | Demand::Blocked | Demand::Round(..) => {
                    *is_for_drain || now >= *made_at + Offer::STANDS_FOR
                }
            };
            if signal.has_been_told() {
                if now < *made_at + FINISHING_AFTER {
                    return true;
                }
                self.finishing.insert(number, signal.clone());
                progress.newly_finishing += 1;
            } else if has_lapsed || signal.request().is_none() {
                signal.take_back();
                self.staying.insert(number, signal.clone());
            } else {
                return true;
            }
            false
        });
        if let Some(urgency) = urgency {
            self.finishing.values().for_each(|signal| signal.escalate(urgency));
        }
        self.check_at = (!self.leaving.is_empty()).then_some(now + TICK);
    }
}

fn queue_of(streams: &BTreeMap<u64, Arc<Signal>>, now: Instant) -> Vec<u64> {
    let mut queue = Vec::from_iter(in_shedding_order(usages(streams, now)));
    queue.reverse();
    queue
}

fn usages(streams: &BTreeMap<u64, Arc<Signal>>, now: Instant) -> Vec<(u64, Usage)> {
    streams.iter().map(|(number, signal)| (*number, signal.usage(now))).collect()
}
