//! One server's judgement of whether it has too many sessions. There is no coordinator: each server
//! works out the same level from the same records, or from a sample of them, and sheds only its own excess.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::count::Count;
use crate::rebalance::offer::{Answers, Plan};
use crate::rebalance::reconnects::{EVIDENCE, Reconnects, Trend, is_out_of_reach};
use crate::rebalance::share::{Member, level, sampling_error};
use crate::sample::write_gap;

const MIN_PERIOD: Duration = Duration::from_secs(1);
/// The period with an excess, in which every count has been written anew, and that at rest.
const WRITE_GAPS_PER_PERIOD: [f64; 2] = [1.25, 4.0];
const BACKOFFS: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_secs(60);
/// A futile try costs clients that reconnect their connections, where a session merely finds no seat.
const RECONNECT_BACKOFFS: RangeInclusive<Duration> =
    Duration::from_secs(15)..=Duration::from_mins(15);

/// Holds something off, for twice as long each time.
#[derive(Clone, Copy, Debug, Default)]
struct Backoff {
    length: Duration,
    until: Option<Instant>,
}

impl Backoff {
    fn renew(&mut self, lengths: RangeInclusive<Duration>, now: Instant) {
        self.length = (self.length * 2).clamp(*lengths.start(), *lengths.end());
        self.until = Some(now + self.length);
    }

    fn holds(self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }
}

#[derive(Clone, Copy, Debug)]
struct Peer {
    member: Member,
    /// How many servers it stands for.
    share: f64,
    /// Its connections at the review before, if it was there.
    earlier: Option<u32>,
    /// Whether the last plan's offers could all have gone to it.
    wanted: bool,
    /// By how much its count has risen while it was wanted, since it was last judged by that.
    gained: i64,
    /// A peer that is listed but takes no sessions is left out of the reviews for a while. It would drag
    /// the level down, and so keep the real ones from filling.
    ignored: Backoff,
}

fn holding(member: Member, connections: u32) -> Member {
    Member { count: Count { connections, ..member.count }, ..member }
}

impl Peer {
    fn as_before(&self) -> Member {
        self.earlier.map_or(self.member, |earlier| holding(self.member, earlier))
    }

    fn rose(&self) -> bool {
        self.earlier.is_some_and(|earlier| self.member.count.connections > earlier)
    }
}

/// Turns successive readings of the directory into plans. Start a new one after a gap in them.
#[derive(Debug, Default)]
pub struct Rebalancer {
    peers: BTreeMap<u64, Peer>,
    /// The highest id that any peer has had. Ids grow, so a higher one has joined since.
    newest: u64,
    fleet: usize,
    earlier: u32,
    /// No offer is made for a while when nobody takes them and no peer is to blame.
    pause: Backoff,
    is_uneven: bool,
    /// Kept where clients reconnect by themselves.
    reconnects: Option<Reconnects>,
    has_given_up: bool,
}

impl Rebalancer {
    /// For a server of streams, whose clients hang up and dial again when they are asked to leave. The counts that
    /// it is given must leave out those that have been asked and are still there, and each counts as moved when asked.
    pub fn for_reconnects() -> Self {
        Self { reconnects: Some(Reconnects::default()), ..Self::default() }
    }

    /// Whether the last review has given some peers up for a while, because those who left kept coming back.
    pub fn has_given_up(&self) -> bool {
        self.has_given_up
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
        self.take_in(peers, answers, i64::from(own.count.connections) - i64::from(earlier), now);
        let connections = |member: Member| f64::from(member.count.connections);
        let total = connections(own)
            + self.peers.values().map(|it| connections(it.member) * it.share).sum::<f64>();
        let trend = self.reconnects.as_mut().map_or(Trend::Missing(0.0), |it| it.trend(total, now));
        self.is_uneven = false;
        if self.pause.holds(now) {
            return None;
        }
        if own.count.connections > own.cap {
            return Some(Plan::evict(own.cap));
        }
        let Trend::Missing(missing) = trend else { return None };

        let trusted = || self.peers.values().filter(|peer| !peer.ignored.holds(now));
        // Sessions on their way may be in no record, so the higher of two readings counts.
        let as_read = || trusted().map(|peer| (peer.member, peer.share)).chain([(own, 1.0)]);
        let as_before = trusted().map(|peer| (peer.as_before(), peer.share));
        let level = level(as_read(), missing)
            .max(level(as_before.chain([(holding(own, earlier), 1.0)]), 0.0));
        // What is shed on too low a guess must move back, whereas the next review makes up for too high a one.
        let share = (level + sampling_error(as_read())) * own.count.capacity();
        // A gap of a session on each side is as level as whole sessions and late counts allow.
        let is_gap = |high: Count, low: Count| {
            high.load() - low.load() > (tolerance * level).max(high.step() + low.step())
        };
        let far_below = || {
            trusted().filter(|peer| peer.member.has_room() && is_gap(own.count, peer.member.count))
        };
        self.is_uneven = f64::from(own.count.connections) > share && far_below().next().is_some();

        // A gap that one reading alone shows is churn, or sessions on their way.
        let was_below = |peer: &Peer| {
            peer.earlier.is_some() && is_gap(holding(own, earlier).count, peer.as_before().count)
        };
        if !self.is_uneven || !far_below().any(was_below) {
            return None;
        }
        // Rounding at random lets very many servers, each a fraction over its share, fill one more.
        let mut plan = Plan { target: (share + rng.f64()) as u32, level: Some(level) };
        // A peer that has been given up before is tried with only as many as it takes to tell.
        if self.reconnects.is_some() && far_below().any(|peer| peer.ignored.until.is_some()) {
            plan.target = plan.target.max(own.count.connections.saturating_sub(EVIDENCE));
        }
        let last = plan.offer(Count { connections: plan.target.saturating_add(1), ..own.count })?;
        for Peer { member, wanted, ignored, .. } in self.peers.values_mut() {
            let is_low = member.count.load() <= last.ceiling_for(member.count);
            *wanted = is_low && member.has_room() && !ignored.holds(now);
        }
        Some(plan).filter(|plan| plan.target < own.count.connections)
    }

    /// Says how many servers the service has, peers or not, since that sets the pace of their writes.
    pub fn set_fleet(&mut self, servers: usize) {
        self.fleet = servers;
    }

    /// The time until the next review. It varies, so that servers do not read in step.
    pub fn period(&self, rng: &mut Rng) -> Duration {
        let period =
            write_gap(self.fleet).mul_f64(WRITE_GAPS_PER_PERIOD[usize::from(!self.is_uneven)]);
        period.max(MIN_PERIOD).mul_f64(0.9 + rng.f64() / 5.0)
    }

    fn take_in(
        &mut self,
        members: impl IntoIterator<Item = (Member, f64)>,
        answers: Answers,
        own_change: i64,
        now: Instant,
    ) {
        let update = |(member, share): (Member, f64)| match self.peers.get(&member.id) {
            Some(old) => {
                Peer { member, share, earlier: Some(old.member.count.connections), ..*old }
            }
            None => Peer {
                member,
                share,
                earlier: None,
                wanted: false,
                gained: 0,
                ignored: Backoff::default(),
            },
        };
        let peers = members.into_iter().map(update).map(|peer| (peer.member.id, peer)).collect();
        let before = std::mem::replace(&mut self.peers, peers);
        let latest = self.peers.last_key_value().map_or(0, |(id, _)| *id);
        let newest = self.newest;
        self.newest = newest.max(latest);
        let has_new_room = |peer: &Peer| {
            // One that has merely been drawn for the first time is no news.
            let is_old = peer.share > 1.0 && peer.member.id <= newest;
            let had_room = before.get(&peer.member.id).map_or(is_old, |old| old.member.has_room());
            peer.member.has_room() && !had_room
        };

        let has_new_room = self.peers.values().any(has_new_room);
        let is_explained = match self.reconnects {
            Some(_) => self.judge_reconnects(answers, own_change, now),
            None => self.judge_moves(answers, now),
        };
        if answers.moved > 0 || has_new_room {
            self.pause = Backoff::default();
        } else if answers.all_declined() && !is_explained {
            self.pause.renew(BACKOFFS, now);
        }
    }

    /// Ignores the peers that should have taken sessions and have not. Returns whether there were any.
    fn judge_moves(&mut self, answers: Answers, now: Instant) -> bool {
        // Sessions that left and reached nobody met a peer that grants seats and then fails.
        let went_astray = answers.moved > 0 && !self.peers.values().any(Peer::rose);
        let mut is_explained = false;
        for peer in self.peers.values_mut() {
            let was_wanted = std::mem::take(&mut peer.wanted);
            if peer.rose() {
                peer.ignored = Backoff::default();
            } else if was_wanted && (answers.no_seat > 0 || went_astray) {
                peer.ignored.renew(BACKOFFS, now);
                is_explained = true;
            }
        }
        is_explained
    }

    /// The same over several reviews, since clients that reconnect take their time.
    fn judge_reconnects(&mut self, answers: Answers, own_change: i64, now: Instant) -> bool {
        let returned = self
            .reconnects
            .as_mut()
            .and_then(|it| it.count_returns(answers.moved, own_change, now));
        self.has_given_up = false;
        for peer in self.peers.values_mut().filter(|peer| peer.wanted) {
            peer.gained += i64::from(peer.member.count.connections)
                - i64::from(peer.as_before().count.connections);
            let Some(returned) = returned.or((peer.gained >= EVIDENCE.into()).then_some(0)) else {
                continue;
            };
            if !is_out_of_reach(std::mem::take(&mut peer.gained), returned) {
                peer.ignored = Backoff::default();
            } else if !peer.ignored.holds(now) {
                peer.ignored.renew(RECONNECT_BACKOFFS, now);
                self.has_given_up = true;
            }
        }
        self.has_given_up
    }
}

#[cfg(test)]
mod tests;
