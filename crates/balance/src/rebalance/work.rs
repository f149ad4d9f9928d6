//! The rules for a server that is balanced by work, and not by its count.
//!
//! Work is converted into connections of the fleet's mean weight, so that weights, slow starts and the level mean what
//! they do by count. A server's work in those units is its *size*. One that has no figure has its count for a size.
//!
//! | Rule | Why |
//! |---|---|
//! | A fleet that is nearly idle is balanced by count. | Its figures are noise. |
//! | So is a server whose requests mostly fail, unless it is heavy even so. | Quick failures look like idleness, but timeouts show overload. |
//! | The level is that of the fleet's highest total in the last 10 s. | Work on its way is in no figure, and must make nobody shed too much. |
//! | In a fleet that is read in samples, it is that of the mean total. | The highest would be the sample that errs the most. |
//! | A server sheds when it is further over the level than its [`threshold`]. | Noise moves nothing. |
//! | It sheds its excess, or half the gap to the lightest peer if that is less, and then waits for 3 s. | Busy time falls by more than what has moved, once queues shorten. |
//! | No connection moves that is over three quarters of that gap. | It would only change which server is the heaviest. |
//! | After two rounds in which nothing could move, one larger connection may. Such tries grow rarer, to one in half an hour. | It may be heavy only because this server is slow, or its next server may have light ones to give away. |
//! | A peer that lacks both connections and work is given a cross-section of them, as by count. | A server with only heavy connections has no means of fine adjustment. |
//! | Other moves have a budget, of four an hour for each connection. | Load that never settles causes no churn. |

mod threshold;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;
use zklb_net::Backoff;

use self::threshold::Threshold;
use crate::rebalance::selection::Trim;
use crate::rebalance::share::{Member, Sampled};

const PEAK_OF: Duration = Duration::from_secs(10);
/// How long the clients that have been sent away may take to reconnect, and their work to show elsewhere.
const SETTLING: Duration = Duration::from_secs(3);
/// The largest connection that moves, as a fraction of the gap to the lightest peer.
const LARGEST_OF_GAP: f64 = 0.75;
/// The same in a fleet that is read in samples, where many servers shed to the lightest at once.
const LARGEST_OF_SAMPLED_GAP: f64 = 0.55;
/// A connection that is younger than this has not shown its work.
const SHORTEST_AGE: Duration = Duration::from_secs(3);
const FRUITLESS_ROUNDS: u32 = 2;
/// The pauses between one server's tries of a larger connection. Each is four times the last. They start over
/// after an hour with none.
const DOMINANT_MOVES: Backoff = Backoff::new(Duration::from_secs(10), LONGEST_DOMINANT_PAUSE);
const LONGEST_DOMINANT_PAUSE: Duration = Duration::from_mins(30);
/// The connection must have been here for this fraction of the time for which the server has been balanced by work, or
/// for the longest pause. That keeps the next server from sending it straight back.
const DOMINANT_AGE: f64 = 0.75;
/// A server is dominated only if its load is this far over the level.
const DOMINATED_AT: f64 = 1.15;
/// Under this load, a server that has tried once tries again only with a connection that leaves it the second fraction of
/// the level. Without a heavier one it would merely swap places with the next server.
const SLOW_AT: f64 = 1.5;
const LEAST_LEFT: f64 = 0.75;
/// While its recent work is under this fraction of its lasting work, a server is working off a queue and needs no try.
const FALLING_UNDER: f64 = 0.8;
/// A peer is being filled while both its count and its work are under this fraction of the level.
const FILLING_UNDER: f64 = 0.7;
/// The time in which the budget grows by one move for each connection. It holds no more than that.
const BUDGET_REFILL: Duration = Duration::from_mins(15);
const SMALLEST_BUDGET: f64 = 24.0;
/// The part of a connection's place that does not depend on its work, so that idle ones cannot pile up without bound.
const COUNT_PART: f64 = 0.1;
/// The time constant with which a surplus falls. A new connection so counts as a mean one until its work has shown.
const SURPLUS_FALLS: Duration = Duration::from_secs(5);

/// A server's work, in multiples of the least that is worth balancing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Work {
    /// The average over about 10 s.
    pub lasting: f64,
    /// The average over a few seconds.
    pub recent: f64,
    /// Set if most requests fail, so that the true work may be far more.
    pub is_lower_bound: bool,
}

/// How a server is to shed work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Relief {
    /// The most connections that may leave.
    pub(super) most: u32,
    /// `None` if those are to be a cross-section.
    pub(super) trim: Option<Trim>,
}

/// The fleet at one review, as one server sees it.
pub(super) struct Comparison<'a> {
    own: Member,
    peers: &'a [Sampled],
    /// The work of a mean connection.
    weight: f64,
    /// The load of every server in a level fleet.
    pub(super) level: f64,
}

impl Comparison<'_> {
    pub(super) fn load_of(&self, member: Member) -> f64 {
        let size =
            member.work.map_or(member.count.connections.into(), |it| it.lasting / self.weight);
        size / member.count.capacity()
    }

    /// Whether `member` is far short of both its connections and its work.
    pub(super) fn is_lacking(&self, member: Member) -> bool {
        self.load_of(member).max(member.count.load()) < FILLING_UNDER * self.level
    }

    /// The most moves that the server can make in a row. It does not shrink as the server sheds.
    fn budget(&self) -> f64 {
        (self.level * f64::from(self.own.count.weight.get())).max(SMALLEST_BUDGET)
    }

    fn open_peers(&self) -> impl Iterator<Item = Member> {
        self.peers.iter().map(|(peer, _)| *peer).filter(Member::has_room)
    }
}

/// What a server remembers from one review of its work to the next.
#[derive(Debug, Default)]
pub(super) struct WorkReviews {
    /// The fleet's work at each recent review.
    totals: VecDeque<(Instant, f64)>,
    began_at: Option<Instant>,
    reviewed_at: Option<Instant>,
    threshold: Threshold,
    /// Whether the last review has found a peer that is to be filled.
    was_filling: bool,
    shed_at: Option<Instant>,
    fruitless_rounds: u32,
    /// Whether the last trim was for a larger connection.
    has_tried_dominant: bool,
    /// How many of those have moved in a row, and when the last did.
    dominant_moves: Option<(u32, Instant)>,
    /// How much of the budget has been used.
    spent: f64,
    surplus: f64,
    /// The least surplus, for as long as the clients that have been sent away may be reconnecting.
    surplus_while_shedding: Option<f64>,
}

impl WorkReviews {
    /// How many connections the server is to seem to have beyond its count, to the clients that place new ones.
    pub(super) fn surplus(&self) -> f64 {
        self.surplus_while_shedding.map_or(self.surplus, |least| self.surplus.max(least))
    }

    /// Forgets the readings, but not the moves that have been made.
    pub(super) fn without_readings(self) -> Self {
        let Self { began_at, spent, has_tried_dominant, dominant_moves, .. } = self;
        Self { began_at, spent, has_tried_dominant, dominant_moves, ..Self::default() }
    }

    /// Takes in a reading, before which so many connections have `moved`. Returns `None` if this server is to be
    /// balanced by count.
    pub(super) fn read<'a>(
        &mut self,
        own: Member,
        peers: &'a [Sampled],
        moved: u32,
        now: Instant,
    ) -> Option<Comparison<'a>> {
        self.began_at.get_or_insert(now);
        self.surplus_while_shedding
            .take_if(|_| self.shed_at.is_some_and(|at| now >= at + SETTLING));
        let elapsed = now - self.reviewed_at.replace(now).unwrap_or(now);
        let connections = f64::from(own.count.connections);
        self.dominant_moves.take_if(|(_, at)| now > *at + 2 * LONGEST_DOMINANT_PAUSE);
        if moved > 0 {
            self.fruitless_rounds = 0;
            if std::mem::take(&mut self.has_tried_dominant) {
                let earlier = self.dominant_moves.map_or(0, |(moves, _)| moves);
                self.dominant_moves = Some((earlier.saturating_add(1), now));
            }
        }
        let is_lower_bound = own.work.is_some_and(|work| work.is_lower_bound);
        let fleet = self.weigh(own, peers, now);
        let fleet = fleet.filter(|fleet| !is_lower_bound || fleet.load_of(own) > own.count.load());
        if let Some(fleet) = &fleet {
            let spent = if self.was_filling { 0.0 } else { f64::from(moved) };
            let refill = fleet.budget() * elapsed.div_duration_f64(BUDGET_REFILL);
            self.spent = (self.spent + spent - refill).max(0.0);
        }

        let size = fleet.as_ref().map_or(connections, |it| it.load_of(own) * own.count.capacity());
        let surplus = (1.0 - COUNT_PART) * (size - connections);
        let kept = (-elapsed.div_duration_f64(SURPLUS_FALLS)).exp();
        self.surplus = surplus + (self.surplus - surplus).max(0.0) * kept;
        fleet
    }

    fn weigh<'a>(
        &mut self,
        own: Member,
        peers: &'a [Sampled],
        now: Instant,
    ) -> Option<Comparison<'a>> {
        own.work?;
        let members = || peers.iter().copied().chain([(own, 1.0)]);
        let total = |of: &dyn Fn(Member) -> Option<f64>| -> f64 {
            members().filter_map(|(member, represents)| Some(of(member)? * represents)).sum()
        };
        let work = total(&|it| Some(it.work?.lasting));
        let connections = total(&|it| it.work.map(|_| it.count.connections.into()));
        if work < total(&|it| it.work.map(|_| 1.0)) || connections == 0.0 {
            return None;
        }
        while self.totals.pop_front_if(|(at, _)| now > *at + PEAK_OF).is_some() {}
        self.totals.push_back((now, work));
        let totals = self.totals.iter().map(|(_, total)| *total);
        let usual = match is_sample(peers) {
            true => totals.sum::<f64>() / self.totals.len() as f64,
            false => totals.fold(work, f64::max),
        };
        let present = work / connections;
        let weight = usual / connections;

        // A full peer takes nothing, so the others share what it lacks.
        let unweighted = Comparison { own, peers, weight: present, level: 0.0 };
        let shares = |it: Member| (it.has_room() || it.id == own.id).then_some(it.count.capacity());
        let level = total(&|it| Some(shares(it)? * unweighted.load_of(it))) / total(&shares);
        Some(Comparison { own, peers, weight, level })
    }

    /// Decides what to shed, if anything.
    pub(super) fn relieve(
        &mut self,
        fleet: &Comparison<'_>,
        now: Instant,
        rng: &mut Rng,
    ) -> Option<Relief> {
        let Comparison { own, level, .. } = *fleet;
        let work = own.work?;
        let whole = fleet.load_of(own);
        let load = whole * f64::midpoint(work.lasting, work.recent) / work.lasting;

        let is_filling = load > level && fleet.open_peers().any(|peer| fleet.is_lacking(peer));
        let was_filling = std::mem::replace(&mut self.was_filling, is_filling);
        let is_over = self.threshold.is_crossed(work.recent, load / level - 1.0, now);
        if !(is_over || is_filling) || self.shed_at.is_some_and(|at| now < at + SETTLING) {
            return None;
        }

        // In units of this server's load, the gap is smaller to a peer that has less capacity.
        let gap_to = |peer: Member| {
            (load - fleet.load_of(peer)) * (peer.count.capacity() / own.count.capacity()).min(1.0)
        };
        let gap = fleet.open_peers().map(gap_to).reduce(f64::max)?;
        let connections = f64::from(own.count.connections);
        let excess = connections * (load - level) / whole;
        // A server that is heavy with few connections would give away the wrong ones.
        let relief = if is_filling && own.count.load() > FILLING_UNDER * level {
            // A lack that shows in only one reading comes from clients on their way.
            Relief { most: if was_filling { (excess + rng.f64()) as u32 } else { 0 }, trim: None }
        } else if is_over {
            self.trim(fleet, load, (load - level).min(gap / 2.0) / whole, gap / whole, now)
        } else {
            return None;
        };
        (relief.most > 0).then(|| {
            self.shed_at = Some(now);
            // However light those are that leave, none must find room here when it reconnects.
            let staying = connections - f64::from(relief.most).min(2.0 * excess + 1.0);
            self.surplus_while_shedding = Some(level * own.count.capacity() - staying);
            relief
        })
    }

    /// `part` and `gap` are fractions of the server's work.
    fn trim(
        &mut self,
        fleet: &Comparison<'_>,
        load: f64,
        part: f64,
        gap: f64,
        now: Instant,
    ) -> Relief {
        let most = (fleet.budget() - self.spent) as u32;
        self.fruitless_rounds += 1;
        let pause = |moves: u32| DOMINANT_MOVES.nth(moves.saturating_mul(2));
        self.has_tried_dominant = self.fruitless_rounds > FRUITLESS_ROUNDS
            && load > DOMINATED_AT * fleet.level
            && fleet.own.work.is_some_and(|work| work.recent > FALLING_UNDER * work.lasting)
            && self.dominant_moves.is_none_or(|(moves, at)| now >= at + pause(moves));
        if self.has_tried_dominant {
            self.fruitless_rounds = 0;
            let balanced_for = now - self.began_at.unwrap_or(now);
            let least_age = LONGEST_DOMINANT_PAUSE.min(balanced_for.mul_f64(DOMINANT_AGE));
            let may_be_slow = self.dominant_moves.is_none() || load > SLOW_AT * fleet.level;
            let largest = if may_be_slow { 1.0 } else { 1.0 - LEAST_LEFT * fleet.level / load };
            return Relief {
                most: most.min(1),
                trim: Some(Trim { part: gap, largest, least_age }),
            };
        }
        let largest =
            gap * if is_sample(fleet.peers) { LARGEST_OF_SAMPLED_GAP } else { LARGEST_OF_GAP };
        Relief { most, trim: Some(Trim { part, largest, least_age: SHORTEST_AGE }) }
    }
}

fn is_sample(peers: &[Sampled]) -> bool {
    peers.iter().any(|(_, represents)| *represents > 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::count::Count;

    #[test]
    fn a_failing_server_sheds_if_it_is_heavy_even_so_and_never_seems_light() {
        let member = |id, lasting, is_lower_bound| Member {
            id,
            count: Count { connections: 10, ..Count::default() },
            cap: u32::MAX,
            work: Some(Work { lasting, recent: lasting, is_lower_bound }),
        };
        let peers = [(member(1, 100.0, false), 1.0)];
        let review = |work| {
            let (mut reviews, now) = (WorkReviews::default(), Instant::now());
            let fleet = reviews.read(member(0, work, true), &peers, 0, now);
            let relief = fleet.and_then(|it| reviews.relieve(&it, now, &mut Rng::with_seed(1)));
            (relief.is_some(), reviews.surplus() < 0.0)
        };
        assert_eq!([review(1000.0), review(10.0)], [(true, false), (false, false)]);
    }
}
