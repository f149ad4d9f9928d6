//! What one client process knows of the servers: who is listed, how loaded, and who to avoid.

use std::fmt::Display;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use crate::count::Count;
use crate::faults::breaker::{Breaker, BreakerMode, BreakerRules, BreakerState, Outcomes, Permit};
use crate::placement::policy::Policy;
use crate::servers::candidate::{Candidate, Membership};
use crate::servers::table::{Entry, Table};

/// How long a server that left the list without draining is kept as a last resort.
const REMEMBER_FOR: Duration = Duration::from_secs(5 * 60);

/// After an outage of all servers, how long the rest get to follow the first that is back.
const RECOVERY: Duration = Duration::from_secs(1);

/// Picks within this time share a pass over the servers. It is longer in a large fleet, so that passes take
/// the same share of the time.
const TICK: Duration = Duration::from_millis(10);
const TICK_PER_SERVER: Duration = Duration::from_micros(100);

/// A server as the directory shows it.
#[derive(Clone, Debug)]
pub struct Listing<K> {
    /// Its address.
    pub server: K,
    /// Changes when the address is registered anew.
    pub incarnation: u64,
    /// Its published count, if it publishes one.
    pub count: Option<Count>,
    /// Whether it is dialled with no handshake, and so neither checks a pick nor tells its count.
    pub plain: bool,
    /// How long ago a plain server was counted.
    pub age: Duration,
    /// The most connections that it takes.
    pub cap: Option<u32>,
    /// Where it runs.
    pub zone: Option<String>,
    /// Whether it is on its way out.
    pub draining: bool,
}

impl<K> Listing<K> {
    /// A server of which nothing but the address is known.
    pub fn new(server: K) -> Self {
        Self {
            server,
            incarnation: 0,
            count: None,
            plain: false,
            age: Duration::ZERO,
            cap: None,
            zone: None,
            draining: false,
        }
    }
}

/// What of a client's settings bears on where its sessions go, and can change while it runs.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// The policy.
    pub policy: Policy,
    /// Under [`Policy::Hash`], the most that a server gets as a multiple of its share, from 1 up.
    pub hash_bound: Option<f64>,
    /// When breakers open.
    pub breaker: BreakerRules,
}

impl Rules {
    /// Whether a key has the same server in every client.
    pub fn keys_agree(&self) -> bool {
        matches!(self.policy, Policy::Hash) && self.hash_bound.is_none()
    }
}

/// The servers, by address `K`. All sessions of a process share one roster, so what one of them
/// finds out spares the others.
#[derive(Debug)]
pub struct Roster<K> {
    pub(crate) servers: Table<K>,
    zone: Option<String>,
    rules: Rules,
    /// The most clients that there are, this one included.
    pub(crate) clients: Option<NonZeroU32>,
    /// How far round robin has come.
    pub(crate) position: Option<f64>,
    ticked_at: Option<Instant>,
    answered_at: Option<Instant>,
    /// When a server was last seen to be the first one back.
    recovered_at: Option<Instant>,
    news: Option<Vec<(K, BreakerState)>>,
}

impl<K> Default for Roster<K> {
    fn default() -> Self {
        Self::new(None)
    }
}

impl<K> Roster<K> {
    /// The empty roster of a client that prefers `zone`.
    pub fn new(zone: Option<String>) -> Self {
        Self {
            servers: Table::new(),
            zone,
            rules: Rules::default(),
            clients: None,
            position: None,
            ticked_at: None,
            answered_at: None,
            recovered_at: None,
            news: None,
        }
    }

    /// The rules in force.
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Puts `rules` in force.
    pub fn set_rules(&mut self, rules: Rules) {
        self.rules = rules;
        self.news.get_or_insert_default();
    }

    /// Says how many clients pick among these servers, this one included, if that is known.
    pub fn set_company(&mut self, clients: Option<NonZeroU32>) {
        self.clients = clients;
    }

    /// `Some` if a session that was [advised](crate::Affinity::advise) to stay may now have to move. It
    /// holds the breakers that have opened or closed.
    pub fn take_news(&mut self) -> Option<Vec<(K, BreakerState)>> {
        self.news.take()
    }

    /// Each server that is listed or in use, with the number of our sessions on it and its breaker.
    pub fn sessions(&self) -> impl Iterator<Item = (&K, u32, BreakerState)> {
        (self.entries())
            .filter(|(_, server)| {
                server.membership == Membership::Listed || server.estimate.held() > 0
            })
            .map(|(key, server)| (key, server.estimate.held(), server.breaker.state()))
    }

    /// How many servers are known.
    pub fn size(&self) -> usize {
        self.entries().len()
    }

    /// Whether any server is believed to be up and to have room.
    pub fn has_eligible(&self) -> bool {
        let heed = self.heeds_breakers();
        self.entries().any(|(_, server)| server.tier(heed).is_eligible())
    }

    /// Until when a wave should be held back, because the first servers to be back from an outage would get all of it.
    pub fn recovering_until(&self, now: Instant) -> Option<Instant> {
        let is_out = |(_, it): Entry<'_, K>| it.membership == Membership::Listed && !is_sound(it);
        let until = self.recovered_at? + RECOVERY;
        (now < until && self.servers.sampled().any(is_out)).then_some(until)
    }

    /// Breakers count only while they leave a server that is up.
    pub(crate) fn heeds_breakers(&self) -> bool {
        self.entries().any(|(_, server)| is_sound(server))
    }

    pub(crate) fn entries(&self) -> impl ExactSizeIterator<Item = Entry<'_, K>> {
        self.servers.entries()
    }
}

fn is_sound(server: &Candidate) -> bool {
    server.membership == Membership::Listed
        && !server.avoided
        && server.breaker.state() == BreakerState::Closed
}

impl<K: Ord + Clone> Roster<K> {
    /// Takes in the whole directory.
    pub fn list(&mut self, listings: impl IntoIterator<Item = Listing<K>>, now: Instant)
    where
        K: Display,
    {
        let before = self.outline();
        self.servers.set_sample([]);
        self.servers.update_all(|server| {
            server.membership = match server.membership {
                Membership::Listed => Membership::Remembered { until: now + REMEMBER_FOR },
                Membership::Draining => Membership::Forgotten,
                gone => gone,
            };
        });
        for Listing { server, incarnation, count, plain, age, cap, zone, draining } in listings {
            let new = |key: &K| Candidate::new(key.to_string(), now);
            self.servers.upsert(server, new, |server| {
                if server.incarnation != incarnation {
                    server.restart(incarnation, now);
                }
                server.membership =
                    if draining { Membership::Draining } else { Membership::Listed };
                server.foreign = self.zone.is_some() && zone != self.zone;
                (server.cap, server.zone) = (cap, zone);
                server.estimate.set_plain(plain);
                if let Some(count) = count {
                    server.read(count, age, now);
                }
            });
        }
        if self.outline() != before {
            self.news.get_or_insert_default();
        }
    }

    /// Takes in the counts of some of the listed servers. Least connections picks among these from now on, since
    /// the others' counts may be of any age.
    pub fn sample(&mut self, listings: impl IntoIterator<Item = Listing<K>>, now: Instant) {
        let mut sample = Vec::new();
        for Listing { server, incarnation, count, age, .. } in listings {
            self.update(&server, |server| match count {
                Some(count) if server.incarnation == incarnation => server.read(count, age, now),
                _ => {}
            });
            sample.push(server);
        }
        self.servers.set_sample(sample);
    }

    /// As much of the list as decides where a session belongs.
    fn outline(&self) -> Vec<impl PartialEq + use<K>> {
        let listed = self.entries().map(|(_, server)| server).filter(|server| server.is_listed());
        listed.map(|it| (it.address_hash, it.incarnation, it.weight(), it.foreign)).collect()
    }

    /// Lets time pass: breakers allow trials, and servers that have been unlisted and unused for some
    /// minutes are forgotten.
    pub fn tick(&mut self, now: Instant) {
        let tick = TICK.max(TICK_PER_SERVER * self.entries().len() as u32);
        if self.ticked_at.is_some_and(|last| now < last + tick) {
            return;
        }
        self.ticked_at = Some(now);
        self.servers.update_all(|server| {
            server.breaker.tick(&self.rules.breaker, now);
            server.estimate.tick(now);
            server.calls.expire(now);
            server.handshakes.expire(now);
        });
        self.servers.retain(|server| {
            let in_use = server.estimate.held() + server.estimate.dialing > 0;
            match server.membership {
                Membership::Listed | Membership::Draining => true,
                Membership::Remembered { until } => in_use || now < until,
                Membership::Forgotten => in_use,
            }
        });
    }

    /// Gives each server's breaker its `mode`. One whose mode changes starts afresh.
    pub fn set_modes(&mut self, mode: impl Fn(&K) -> BreakerMode, now: Instant) {
        let changes = self.entries().filter(|(key, server)| mode(key) != server.breaker.mode());
        for key in Vec::from_iter(changes.map(|(key, _)| key.clone())) {
            self.judge(&key, now, |breaker, _| *breaker = Breaker::new(mode(&key), now));
        }
    }

    /// A handshake with `server` begins. It ends with [`Self::landed`] or [`Self::gave_up`].
    pub fn dialing(&mut self, server: &K) {
        self.update(server, |server| server.estimate.dialing += 1);
    }

    /// A handshake that has begun is known to have written no hello yet, or that is no longer so.
    pub fn connecting(&mut self, server: &K, is_connecting: bool) {
        let change = if is_connecting { 1 } else { -1 };
        self.update(server, |Candidate { estimate, .. }| {
            estimate.connecting = estimate.connecting.saturating_add_signed(change);
        });
    }

    /// A handshake ended without a session.
    pub fn gave_up(&mut self, server: &K) {
        self.update(server, |server| server.estimate.end_dial());
    }

    /// A handshake ended with a session, which lasts until [`Self::closed`].
    pub fn landed(&mut self, server: &K, now: Instant) {
        self.gave_up(server);
        self.update(server, |server| server.estimate.hold(1, now));
        self.judge(server, now, |breaker, _| breaker.dial_answered(true, now));
    }

    /// A session ended.
    pub fn closed(&mut self, server: &K, now: Instant) {
        self.update(server, |server| {
            server.estimate.hold(-1, now);
            server.said_full = false;
        });
    }

    /// The server itself told its count, so it is also alive.
    pub fn heard(&mut self, server: &K, count: Count, now: Instant) {
        let weights = self.servers.update(server, |server| {
            let before = server.weight();
            server.estimate.hear(count, now);
            server.said_full = false;
            (before, server.weight())
        });
        if weights.is_some_and(|(before, after)| before != after) {
            self.news.get_or_insert_default();
        }
        self.reached(server, now);
    }

    /// The server has answered a dial.
    pub fn reached(&mut self, server: &K, now: Instant) {
        // The fault may have been on our side. Unless the rest are asked now, the first server to
        // answer would be the only eligible one, and get every waiting session.
        if self.servers.get(server).is_some_and(|server| server.avoided) {
            if !self.heeds_breakers() {
                self.recovered_at = Some(now);
            }
            self.servers.update_all(|other| {
                if other.avoided {
                    other.probe_at = now;
                }
            });
        }
        self.update(server, |server| server.trust(now));
        self.judge(server, now, |breaker, _| breaker.dial_answered(false, now));
    }

    /// What was just [heard](Self::heard) came with a refusal for being full.
    pub fn full(&mut self, server: &K) {
        self.update(server, |server| server.said_full = true);
    }

    /// The `count` that was just [heard](Self::heard) came with the refusal of a session.
    pub fn turned_away(&mut self, server: &K, count: Count) {
        self.update(server, |server| server.estimate.turned_away(count));
    }

    /// The server answered a hello after this long.
    pub fn shook_hands(&mut self, server: &K, took: Duration, now: Instant) {
        self.update(server, |server| server.handshakes.learn(took, now));
        self.answered_at = Some(now);
    }

    /// Whether a hello has been answered `since` then, by `server` or else by any.
    pub fn has_answered(&self, server: Option<&K>, since: Instant) -> bool {
        let at =
            server.map_or(self.answered_at, |server| self.get(server)?.handshakes.sampled_at());
        at.is_some_and(|at| at >= since)
    }

    /// The server is late, silent or stopping. It is asked last until it is heard again.
    pub fn avoid(&mut self, server: &K, now: Instant) {
        self.update(server, |server| server.avoid(now));
    }

    /// The server will have no session. It is avoided, or forgotten if it was only remembered.
    pub fn refused(&mut self, server: &K, now: Instant) {
        self.update(server, |server| {
            server.avoid(now);
            if let Membership::Remembered { .. } = server.membership {
                server.membership = Membership::Forgotten;
            }
        });
    }

    /// A dial failed. That counts as a refusal, and with the breaker too.
    pub fn failed(&mut self, server: &K, now: Instant) {
        self.refused(server, now);
        self.judge(server, now, |breaker, rules| breaker.dial_failed(rules, now));
    }

    /// Whether sessions should leave `server`.
    pub fn has_tripped(&self, server: &K) -> bool {
        self.get(server).is_some_and(|server| server.breaker.state() == BreakerState::Open)
            && self.heeds_breakers()
    }

    /// Asks for a session on `server` that has calls waiting.
    pub fn permit(&mut self, server: &K) -> Permit {
        match self.servers.update(server, |server| server.breaker.permit()) {
            Some(permit) if permit != Permit::All && self.heeds_breakers() => permit,
            _ => Permit::All,
        }
    }

    /// Calls on `server` have ended.
    pub fn called(&mut self, server: &K, outcomes: Outcomes, now: Instant) {
        if let Some(took) = outcomes.round_trip {
            self.update(server, |server| server.calls.learn(took, now));
        }
        self.judge(server, now, |breaker, rules| breaker.called(outcomes, rules, now));
    }

    /// A listed server to ask for its count in the background, where no session waits on it: one
    /// that is avoided, or whose count has gone stale.
    pub fn next_probe(&mut self, now: Instant) -> Option<K> {
        let is_due = |(_, it): &Entry<'_, K>| {
            let is_worth_asking = it.avoided || !it.estimate.is_plain();
            it.probe_at <= now && it.membership == Membership::Listed && is_worth_asking
        };
        // Other policies pick outside the sample too.
        let picks_all = self.servers.has_sample() && self.rules.policy != Policy::LeastConnections;
        let avoided = self.entries().take_while(|_| picks_all).filter(|(_, it)| it.avoided);
        let due = self.servers.sampled().chain(avoided).filter(is_due);
        let (key, _) = due.min_by_key(|(_, server)| server.probe_at)?;
        let key = key.clone();
        self.update(&key, |server| server.probe(now));
        Some(key)
    }

    /// Whether `server` is dialled with no handshake.
    pub fn is_plain(&self, server: &K) -> bool {
        self.get(server).is_some_and(|server| server.estimate.is_plain())
    }

    /// Whether every server is.
    pub fn is_all_plain(&self) -> bool {
        self.entries().all(|(_, server)| server.estimate.is_plain()) && self.entries().len() > 0
    }

    /// Whether `server` is believed to be at its cap.
    pub fn seems_full(&self, server: &K) -> bool {
        self.get(server).is_some_and(Candidate::seems_full)
    }

    /// The servers that have left the list, and still have sessions of ours.
    pub fn departed(&self) -> impl Iterator<Item = &K> {
        let has_departed = |server: &Candidate| !server.is_listed() && server.estimate.held() > 0;
        self.entries().filter(move |(_, server)| has_departed(server)).map(|(key, _)| key)
    }

    /// How many connections `server` is believed to have from other processes.
    pub fn others(&self, server: &K) -> u32 {
        self.servers.get(server).map_or(0, |server| server.estimate.others())
    }

    pub(crate) fn get(&self, server: &K) -> Option<&Candidate> {
        self.servers.get(server)
    }

    pub(crate) fn update(&mut self, server: &K, change: impl FnOnce(&mut Candidate)) {
        self.servers.update(server, change);
    }

    /// Changes a breaker, and makes news of its verdict.
    fn judge(&mut self, key: &K, now: Instant, change: impl FnOnce(&mut Breaker, &BreakerRules)) {
        let states = self.servers.update(key, |Candidate { breaker, .. }| {
            let before = breaker.state();
            change(breaker, &self.rules.breaker);
            (before, breaker.state())
        });
        let Some((before, after)) = states.filter(|(before, after)| before != after) else {
            return;
        };
        let is_verdict = before == BreakerState::Closed || after == BreakerState::Closed;
        self.news.get_or_insert_default().extend(is_verdict.then(|| (key.clone(), after)));

        // Servers that failed together have often recovered together. Unless the rest are tried now,
        // every session would flee to this one.
        let is_alone = || !self.entries().any(|(other, server)| other != key && is_sound(server));
        if after == BreakerState::Closed && is_alone() {
            self.servers.update_all(|server| server.breaker.relent(now));
            self.recovered_at = Some(now);
        }
    }
}
