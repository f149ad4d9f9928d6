//! One server's decision on whether it has too many sessions. There is no coordinator: each server works out the same
//! level from the same records, and sheds only its own excess. The level is the load that every server would have if
//! the sessions were shared by weight, within caps.
//!
//! | Rule | Why |
//! |---|---|
//! | The gap to a peer must be over the tolerance and over two sessions, in two readings in a row. | Churn moves nothing. |
//! | The higher of the levels in the last two readings counts. | Sessions on their way may be in no record, and must make nobody shed too many. |
//! | Only the excess is offered, and a fraction is rounded at random. | An empty server fills even among very many that are barely over their share. |
//! | The next server must meet the [offer](super::offer)'s terms by its true count. | Late records cause no herd, and a level cluster is still. |
//! | An offer expires after 10 s. | A late move would come on top of the one that replaced it. |
//! | A peer that should have taken sessions and took none is excluded for 2 s, doubling to 60 s. | A peer that is listed but unreachable does not keep the others from filling. |
//!
//! A server that has a figure of [work](super::work) finds its excess by other rules, and excludes peers by these.
//!
//! In a large fleet a server reads only a [sample](crate::Sampler) of the records. It adds the sample's standard error
//! to its share, so that a wrong estimate moves too few sessions rather than too many. It also reviews less often
//! there, in step with the rate at which records are written.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use zklb_net::Backoff;

use crate::count::Count;
use crate::rebalance::offer::{Answers, Plan, Terms};
use crate::rebalance::reconnects::{MIN_RETURNS, Reconnects, Trend, is_out_of_reach};
use crate::rebalance::share::{Member, level, sampling_error};
use crate::rebalance::work::{Comparison, Relief, WorkReviews};
use crate::sample::write_gap;

const MIN_PERIOD: Duration = Duration::from_secs(1);
/// The time between reviews while the server has an excess, in units of the time between a record's writes. Every count
/// has been written anew by then.
const UNEVEN_PERIOD: f64 = 1.25;
/// The time between reviews while the server has no excess, in the same unit.
const EVEN_PERIOD: f64 = 4.0;
/// How long an unreachable peer is excluded, and how long offers pause when nobody takes them.
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
/// How long an unreachable peer is excluded where clients reconnect. This is longer, because a futile try costs such
/// clients their connections, whereas a session merely finds no seat.
const RECONNECT_BACKOFF: Backoff = Backoff::new(Duration::from_secs(15), Duration::from_mins(15));

/// A hold-down timer, which runs for longer after each failure.
#[derive(Clone, Copy, Debug, Default)]
struct HoldDown {
    failures: u32,
    until: Option<Instant>,
}

impl HoldDown {
    fn renew(&mut self, backoff: Backoff, now: Instant) {
        self.until = Some(now + backoff.nth(self.failures));
        self.failures = self.failures.saturating_add(1);
    }

    fn is_active(self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }
}

#[derive(Clone, Copy, Debug)]
struct Peer {
    member: Member,
    /// How many servers the peer represents in a sample.
    represents: f64,
    /// The peer's connections at the previous review, if it was read then.
    earlier: Option<u32>,
    /// Whether the peer met the terms of all the last plan's offers, and so should have gained sessions.
    is_target: bool,
    /// By how much the peer's count has risen while it was a target, since it was last judged.
    gained: i64,
    /// A peer that is listed but takes no sessions is left out of the reviews for a while. It would lower the level,
    /// and so keep the reachable peers from filling.
    exclusion: HoldDown,
}

fn with_connections(member: Member, connections: u32) -> Member {
    Member { count: Count { connections, ..member.count }, ..member }
}

impl Peer {
    fn as_before(&self) -> Member {
        self.earlier.map_or(self.member, |earlier| with_connections(self.member, earlier))
    }

    fn has_grown(&self) -> bool {
        self.earlier.is_some_and(|earlier| self.member.count.connections > earlier)
    }
}

/// Turns successive readings of the peers' records into plans.
#[derive(Debug, Default)]
pub struct Rebalancer {
    peers: BTreeMap<u64, Peer>,
    /// The highest id that any peer has had. Ids grow, so a peer with a higher one has joined since.
    newest: u64,
    /// How many servers the service has.
    fleet: usize,
    /// This server's connections at the previous review.
    earlier: u32,
    /// Pauses all offers when nobody takes them and no unreachable peer explains that.
    pause: HoldDown,
    is_uneven: bool,
    /// Set if clients reconnect by themselves.
    reconnects: Option<Reconnects>,
    has_given_up: bool,
    work: WorkReviews,
}

impl Rebalancer {
    /// A rebalancer for a server of streams, whose clients hang up and dial again when they are asked to leave. The
    /// caller must count a stream as moved as soon as it is asked, and leave it out of the counts from then on.
    pub fn for_reconnects() -> Self {
        Self { reconnects: Some(Reconnects::default()), ..Self::default() }
    }

    /// Forgets the readings so far. Call it when there is a gap in them.
    pub fn start_over(&mut self) {
        let Self { reconnects, work, .. } = std::mem::take(self);
        self.reconnects = reconnects.map(|_| Reconnects::default());
        self.work = work.without_readings();
    }

    /// Whether the last review has excluded some peers for a while, because the clients that left kept coming back.
    pub fn has_given_up(&self) -> bool {
        self.has_given_up
    }

    /// How many connections clients are to add to this server's count, so that the count stands for its work.
    pub fn surplus(&self) -> f64 {
        self.work.surplus()
    }

    /// Decides how many connections this server should shed, if any.
    ///
    /// `own` has this server's true count. `peers` are the other servers that are up, or a sample of them, each with
    /// the number of servers that it represents. `answers` are those since the last review, and `tolerance` is a
    /// fraction of the level.
    pub fn review(
        &mut self,
        own: Member,
        peers: impl IntoIterator<Item = (Member, f64)>,
        answers: Answers,
        tolerance: f64,
        now: Instant,
        rng: &mut Rng,
    ) -> Option<Plan> {
        let earlier = std::mem::replace(&mut self.earlier, own.count.connections);
        self.update_peers(
            peers,
            answers,
            i64::from(own.count.connections) - i64::from(earlier),
            now,
        );
        let connections = |member: Member| f64::from(member.count.connections);
        let total = connections(own)
            + self.peers.values().map(|it| connections(it.member) * it.represents).sum::<f64>();
        let trend = self.reconnects.as_mut().map_or(Trend::Missing(0.0), |it| it.trend(total, now));
        let included = self.peers.values().filter(|peer| !peer.exclusion.is_active(now));
        let sample = Vec::from_iter(included.map(|peer| (peer.member, peer.represents)));
        let fleet = self.work.read(own, &sample, answers.moved, now);
        // Work changes with no connection coming or going, so it needs frequent reviews at all times.
        self.is_uneven = fleet.is_some();
        if self.pause.is_active(now) {
            return None;
        }
        if own.count.connections > own.cap {
            return Some(Plan::evict(own.cap));
        }
        let Trend::Missing(missing) = trend else { return None };
        match fleet {
            Some(fleet) => self.plan_by_work(own, &fleet, now, rng),
            None => self.plan_by_count(own, earlier, missing, tolerance, now, rng),
        }
    }

    fn plan_by_work(
        &mut self,
        own: Member,
        fleet: &Comparison<'_>,
        now: Instant,
        rng: &mut Rng,
    ) -> Option<Plan> {
        let Relief { most, trim } = self.work.relieve(fleet, now, rng)?;
        // The few connections of a trim may all go to one peer, and so show nothing of the others.
        for Peer { member, is_target, exclusion, .. } in self.peers.values_mut() {
            let is_low = trim.is_none() && fleet.is_lacking(*member);
            *is_target = is_low && member.has_room() && !exclusion.is_active(now);
        }
        let target = own.count.connections.saturating_sub(most);
        Some(Plan { target, trim, terms: Terms::Under(fleet.level) })
    }

    /// `earlier` is this server's count at the previous review, and so many clients may be `missing` from all counts.
    fn plan_by_count(
        &mut self,
        own: Member,
        earlier: u32,
        missing: f64,
        tolerance: f64,
        now: Instant,
        rng: &mut Rng,
    ) -> Option<Plan> {
        let included = || self.peers.values().filter(|peer| !peer.exclusion.is_active(now));
        // Sessions on their way may be in no record, so the higher of two readings counts.
        let as_read = || included().map(|peer| (peer.member, peer.represents)).chain([(own, 1.0)]);
        let as_before = included().map(|peer| (peer.as_before(), peer.represents));
        let level = level(as_read(), missing)
            .max(level(as_before.chain([(with_connections(own, earlier), 1.0)]), 0.0));
        // Sessions that are shed on too low an estimate must move back, whereas the next review corrects too high a
        // one.
        let share = (level + sampling_error(as_read())) * own.count.capacity();
        // Counts are whole numbers and arrive late, so a gap of one session on each side counts as level.
        let is_gap = |high: Count, low: Count| {
            high.load() - low.load() > (tolerance * level).max(high.step() + low.step())
        };
        let far_below = || {
            included().filter(|peer| peer.member.has_room() && is_gap(own.count, peer.member.count))
        };
        self.is_uneven = f64::from(own.count.connections) > share && far_below().next().is_some();

        // A gap that shows in only one reading comes from churn, or from sessions on their way.
        let was_below = |peer: &Peer| {
            peer.earlier.is_some()
                && is_gap(with_connections(own, earlier).count, peer.as_before().count)
        };
        if !self.is_uneven || !far_below().any(was_below) {
            return None;
        }
        // Rounding at random lets very many servers, each a fraction over its share, fill one more.
        let target = (share + rng.f64()) as u32;
        let mut plan = Plan { target, trim: None, terms: Terms::Improving(level) };
        // A peer that has been excluded before is tried with only as many clients as it takes to judge it.
        if self.reconnects.is_some() && far_below().any(|peer| peer.exclusion.until.is_some()) {
            plan.target = plan.target.max(own.count.connections.saturating_sub(MIN_RETURNS));
        }
        let last = plan.offer(Count { connections: plan.target.saturating_add(1), ..own.count })?;
        for Peer { member, is_target, exclusion, .. } in self.peers.values_mut() {
            let is_low = member.count.load() <= last.ceiling_for(member.count);
            *is_target = is_low && member.has_room() && !exclusion.is_active(now);
        }
        Some(plan).filter(|plan| plan.target < own.count.connections)
    }

    /// Sets the number of servers in the service, peers or not. That number decides how often they write their records.
    pub fn set_fleet(&mut self, servers: usize) {
        self.fleet = servers;
    }

    /// The time until the next review. It varies, so that servers do not read in step.
    pub fn period(&self, rng: &mut Rng) -> Duration {
        let write_gaps = if self.is_uneven { UNEVEN_PERIOD } else { EVEN_PERIOD };
        let period = write_gap(self.fleet).mul_f64(write_gaps);
        period.max(MIN_PERIOD).mul_f64(0.9 + rng.f64() / 5.0)
    }

    fn update_peers(
        &mut self,
        members: impl IntoIterator<Item = (Member, f64)>,
        answers: Answers,
        own_change: i64,
        now: Instant,
    ) {
        let update = |(member, represents): (Member, f64)| match self.peers.get(&member.id) {
            Some(old) => {
                Peer { member, represents, earlier: Some(old.member.count.connections), ..*old }
            }
            None => Peer {
                member,
                represents,
                earlier: None,
                is_target: false,
                gained: 0,
                exclusion: HoldDown::default(),
            },
        };
        let peers = members.into_iter().map(update).map(|peer| (peer.member.id, peer)).collect();
        let before = std::mem::replace(&mut self.peers, peers);
        let latest = self.peers.last_key_value().map_or(0, |(id, _)| *id);
        let newest = self.newest;
        self.newest = newest.max(latest);
        let has_new_room = |peer: &Peer| {
            // An old server that is in the sample for the first time has not gained room.
            let is_old = peer.represents > 1.0 && peer.member.id <= newest;
            let had_room = before.get(&peer.member.id).map_or(is_old, |old| old.member.has_room());
            peer.member.has_room() && !had_room
        };

        let has_new_room = self.peers.values().any(has_new_room);
        let is_explained = match self.reconnects {
            Some(_) => self.exclude_by_reconnects(answers, own_change, now),
            None => self.exclude_by_moves(answers, now),
        };
        if answers.moved > 0 || has_new_room {
            self.pause = HoldDown::default();
        } else if answers.all_declined() && !is_explained {
            self.pause.renew(BACKOFF, now);
        }
    }

    /// Excludes the peers that should have taken sessions and have not. Returns whether there were any.
    fn exclude_by_moves(&mut self, answers: Answers, now: Instant) -> bool {
        // If sessions have left and no peer has grown, some peer grants seats and then fails.
        let moves_were_lost = answers.moved > 0 && !self.peers.values().any(Peer::has_grown);
        let mut is_explained = false;
        for peer in self.peers.values_mut() {
            let was_target = std::mem::take(&mut peer.is_target);
            if peer.has_grown() {
                peer.exclusion = HoldDown::default();
            } else if was_target && (answers.no_seat > 0 || moves_were_lost) {
                peer.exclusion.renew(BACKOFF, now);
                is_explained = true;
            }
        }
        is_explained
    }

    /// Excludes the peers that reconnecting clients do not reach. Those clients take their time, so the evidence is
    /// gathered over several reviews. Returns whether any peer was excluded.
    fn exclude_by_reconnects(&mut self, answers: Answers, own_change: i64, now: Instant) -> bool {
        let returned = self
            .reconnects
            .as_mut()
            .and_then(|it| it.count_returns(answers.moved, own_change, now));
        self.has_given_up = false;
        for peer in self.peers.values_mut().filter(|peer| peer.is_target) {
            peer.gained += i64::from(peer.member.count.connections)
                - i64::from(peer.as_before().count.connections);
            let Some(returned) = returned.or((peer.gained >= MIN_RETURNS.into()).then_some(0))
            else {
                continue;
            };
            if !is_out_of_reach(std::mem::take(&mut peer.gained), returned) {
                peer.exclusion = HoldDown::default();
            } else if !peer.exclusion.is_active(now) {
                peer.exclusion.renew(RECONNECT_BACKOFF, now);
                self.has_given_up = true;
            }
        }
        self.has_given_up
    }
}

#[cfg(test)]
mod tests;
