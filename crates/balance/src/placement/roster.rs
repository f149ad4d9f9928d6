//! What one client process believes about the servers: which are listed, how loaded they are, and which to avoid.
//!
//! The directory and the answers to dials both feed it, and picks read it. A server's
//! [tier](crate::servers::candidate::Tier) sums up what is known.
//!
//! An **avoided** server returns only when it answers or registers anew, never by the passing of time. Each pick
//! sends a few probes in the background, to servers that are avoided or whose count is stale, so no session waits to
//! find out.
//!
//! A server that leaves the list without draining is **remembered** as a last resort, so that a list which is
//! wrongly empty stops no session. It is forgotten when a dial to it fails, or after a time.

mod breakers;
mod dials;
pub(crate) mod memory;

use std::fmt::Display;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use crate::count::Count;
use crate::faults::breaker::{BreakerRules, BreakerState};
use crate::faults::recovery::{Census, Recovery, Ticket};
use crate::placement::policy::Policy;
use crate::rebalance::offer::Offer;
use crate::servers::candidate::{Candidate, Membership};
use crate::servers::table::{Entry, Table};

/// How long a server that left the list without draining is remembered. That is safe, because a hello names the
/// service, so no other program can pass for the server.
const REMEMBER_FOR: Duration = Duration::from_secs(5 * 60);
/// How long a plain server is remembered. Any program may take its port, so this is only long enough for a server
/// whose ZooKeeper session has expired to register again.
const REMEMBER_PLAIN_FOR: Duration = Duration::from_secs(5);

/// The least time between two passes of [`Roster::tick`] over all servers.
const TICK: Duration = Duration::from_millis(10);
/// In a large fleet the time between passes grows by this much for each server, so that their share of the CPU stays
/// the same.
const TICK_PER_SERVER: Duration = Duration::from_micros(100);

/// A server as the directory shows it.
#[derive(Clone, Debug)]
pub struct Listing<K> {
    /// The server's address.
    pub server: K,
    /// Changes when the address is registered anew.
    pub incarnation: u64,
    /// The server's published count, if it publishes one.
    pub count: Option<Count>,
    /// Whether the server is dialled with no handshake, and so neither checks a pick nor tells its count.
    pub plain: bool,
    /// How long ago a plain server was counted.
    pub age: Duration,
    /// The most connections that the server takes.
    pub cap: Option<u32>,
    /// How many connections to add to the count, so that it stands for the server's work.
    pub surplus: i32,
    /// The server's zone.
    pub zone: Option<String>,
    /// Whether the server has stopped taking new connections.
    pub draining: bool,
    /// Whether it has stopped only because its program is down, and so is expected back.
    pub is_expected_back: bool,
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
            surplus: 0,
            zone: None,
            draining: false,
            is_expected_back: false,
        }
    }
}

/// The settings that decide where a client's sessions go. They can change while it runs.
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
    /// How many clients pick among the same plain servers, this one included, if that is known.
    pub(crate) listeners: Option<NonZeroU32>,
    /// How many of the next connections are taken to be clients that this process has sent away for balance.
    pub(crate) expected_reconnects: u32,
    /// When those that have not come are no longer expected.
    reconnects_until: Option<Instant>,
    /// The position of round robin.
    pub(crate) position: Option<f64>,
    ticked_at: Option<Instant>,
    /// When any server last answered a hello.
    answered_at: Option<Instant>,
    /// How many servers of the latest list are [expected back](Listing::is_expected_back). `None` before the first.
    expected_back: Option<u32>,
    recovery: Recovery,
    /// What [`Self::take_changes`] returns next.
    changes: Option<Vec<(K, BreakerState)>>,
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
            listeners: None,
            expected_reconnects: 0,
            reconnects_until: None,
            position: None,
            ticked_at: None,
            answered_at: None,
            expected_back: None,
            recovery: Recovery::default(),
            changes: None,
        }
    }

    /// The rules in force.
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Puts `rules` in force.
    pub fn set_rules(&mut self, rules: Rules) {
        self.rules = rules;
        self.changes.get_or_insert_default();
    }

    /// Says how many clients pick among these servers, this one included, if that is known.
    pub fn set_listener_count(&mut self, listeners: Option<NonZeroU32>) {
        self.listeners = listeners;
    }

    /// Takes in that this process has asked `clients` more to reconnect, in order to level the load.
    pub fn expect_reconnects(&mut self, clients: u32, now: Instant) {
        self.expected_reconnects = self.expected_reconnects.saturating_add(clients);
        self.reconnects_until = Some(now + Offer::STANDS_FOR);
    }

    /// The servers that are listed, are not avoided, and are believed to have room.
    pub fn eligible(&self) -> impl Iterator<Item = &K> {
        let breakers_apply = self.breakers_apply();
        let eligible =
            self.entries().filter(move |(_, server)| server.tier(breakers_apply).is_eligible());
        eligible.map(|(key, _)| key)
    }

    /// Returns `Some` if anything has changed that could make a session [decide](crate::Affinity::decide) to move.
    /// It lists the breakers that have opened or closed since the last call.
    pub fn take_changes(&mut self) -> Option<Vec<(K, BreakerState)>> {
        self.changes.take()
    }

    /// Each server that is listed or in use, with this process's sessions on it and the state of its breaker.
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
        self.eligible().next().is_some()
    }

    /// Whether the search that has `ticket` should wait a moment, because servers are returning from an outage and
    /// those that are back have had their share.
    pub fn should_wait_for_returns(&mut self, ticket: &mut Ticket, now: Instant) -> bool {
        self.recovery.holds(ticket, now)
    }

    /// Tells the recovery how many servers there are. A client that has no list yet has seen no outage.
    fn take_census(&mut self, now: Instant) {
        let Some(expected_back) = self.expected_back else { return };
        let mut census = Census { healthy: 0, listed: expected_back };
        for (_, server) in self.entries().filter(|(_, it)| it.membership == Membership::Listed) {
            census.listed += 1;
            census.healthy += u32::from(is_healthy(server));
        }
        self.recovery.observe(census, now);
    }

    /// Takes each server that publishes no count to be as loaded by other processes as its peers are on average. It
    /// would otherwise seem the emptiest to every process.
    fn estimate_uncounted(&mut self) {
        if !self.entries().any(|(_, server)| server.estimate.is_uncounted()) {
            return;
        }
        let mut others = 0.0;
        let mut capacity = 0.0;
        for (_, server) in self.entries().filter(|(_, it)| it.estimate.is_known() && is_healthy(it))
        {
            others += f64::from(server.estimate.others());
            capacity += server.summary.capacity;
        }
        let load = if capacity > 0.0 { others / capacity } else { 0.0 };
        self.servers.update_all(|server| {
            if server.estimate.is_uncounted() {
                server.estimate.assume_others((load * server.summary.capacity).round() as u32);
            }
        });
    }

    /// Breakers apply only while they leave at least one healthy server. Otherwise all are ignored, forced ones too.
    pub(crate) fn breakers_apply(&self) -> bool {
        self.entries().any(|(_, server)| is_healthy(server))
    }

    pub(crate) fn entries(&self) -> impl ExactSizeIterator<Item = Entry<'_, K>> {
        self.servers.entries()
    }
}

fn is_healthy(server: &Candidate) -> bool {
    server.membership == Membership::Listed
        && !server.avoided
        && server.breaker.state() == BreakerState::Closed
}

impl<K: Ord + Clone> Roster<K> {
    /// Replaces the list of servers with the whole directory.
    pub fn list(&mut self, listings: impl IntoIterator<Item = Listing<K>>, now: Instant)
    where
        K: Display,
    {
        let before = self.fingerprint();
        self.servers.set_sample([]);
        self.servers.update_all(|server| {
            server.membership = match server.membership {
                Membership::Listed if server.estimate.is_plain() => {
                    Membership::Remembered { until: now + REMEMBER_PLAIN_FOR }
                }
                Membership::Listed => Membership::Remembered { until: now + REMEMBER_FOR },
                Membership::Draining | Membership::LastResort => Membership::Forgotten,
                gone => gone,
            };
        });
        let mut expected_back = 0;
        for listing in listings {
            let Listing { server, incarnation, count, plain, age, cap, zone, draining, .. } =
                listing;
            expected_back += u32::from(listing.is_expected_back);
            let new = |key: &K| Candidate::new(key.to_string(), now);
            self.servers.upsert(server, new, |server| {
                if server.incarnation != incarnation {
                    server.restart(incarnation, now);
                }
                server.membership =
                    if draining { Membership::Draining } else { Membership::Listed };
                server.is_remote = self.zone.is_some() && zone != self.zone;
                server.cap = cap;
                server.surplus = listing.surplus;
                server.zone = zone;
                server.estimate.set_plain(plain);
                if let Some(count) = count {
                    server.read(count, age, now);
                }
            });
        }
        self.expected_back = Some(expected_back);
        self.take_census(now);
        self.estimate_uncounted();
        if self.fingerprint() != before {
            self.changes.get_or_insert_default();
        }
    }

    /// Keeps a `server` that is listed as draining as a last resort, until the next list.
    pub fn keep_as_last_resort(&mut self, server: &K) {
        self.update(server, |it| it.membership = Membership::LastResort);
    }

    /// Forgets the plain servers that have left the list. Call it when the previous list was of unknown age, as a
    /// cached one is.
    pub fn forget_vanished_plain(&mut self) {
        self.servers.update_all(|server| {
            if server.estimate.is_plain()
                && matches!(server.membership, Membership::Remembered { .. })
            {
                server.membership = Membership::Forgotten;
            }
        });
    }

    /// Records the counts of a sample of the listed servers. Least connections picks within the sample from now on,
    /// since the other counts may be of any age.
    pub fn sample(&mut self, listings: impl IntoIterator<Item = Listing<K>>, now: Instant) {
        let mut sample = Vec::new();
        for Listing { server, incarnation, count, age, surplus, .. } in listings {
            self.update(&server, |server| match count {
                Some(count) if server.incarnation == incarnation => {
                    server.surplus = surplus;
                    server.read(count, age, now);
                }
                _ => {}
            });
            sample.push(server);
        }
        self.servers.set_sample(sample);
        self.estimate_uncounted();
    }

    /// The parts of the list that decide where a session belongs, to compare before and after a change.
    fn fingerprint(&self) -> Vec<impl PartialEq + use<K>> {
        let listed = self.entries().map(|(_, server)| server).filter(|server| server.is_listed());
        listed.map(|it| (it.address_hash, it.incarnation, it.weight(), it.is_remote)).collect()
    }

    /// Applies the passing of time: breakers allow trials, and servers that have been unlisted and unused for some
    /// minutes are forgotten. A plain server is forgotten after some seconds, used or not.
    ///
    /// An unlisted plain server is kept for as long as it `still_runs`, which means that the process at its address is
    /// known to be the one that was listed.
    pub fn tick(&mut self, now: Instant, still_runs: impl Fn(&K) -> bool) {
        let tick = TICK.max(TICK_PER_SERVER * self.entries().len() as u32);
        if self.ticked_at.is_some_and(|last| now < last + tick) {
            return;
        }
        self.ticked_at = Some(now);
        self.take_census(now);
        if self.reconnects_until.take_if(|until| *until <= now).is_some() {
            self.expected_reconnects = 0;
        }
        let lasting = self.entries().filter(|(_, server)| server.breaker.has_lasting_stream(now));
        for server in Vec::from_iter(lasting.map(|(key, _)| key.clone())) {
            self.update_breaker(&server, now, |breaker, _| breaker.served(now));
        }
        let has_expired = |(key, server): &Entry<'_, K>| {
            matches!(server.membership, Membership::Remembered { until } if until <= now)
                && server.estimate.is_plain()
                && !still_runs(key)
        };
        for key in Vec::from_iter(self.entries().filter(has_expired).map(|(key, _)| key.clone())) {
            self.update(&key, |server| server.membership = Membership::Forgotten);
        }
        self.servers.update_all(|server| {
            server.breaker.tick(&self.rules.breaker, now);
            server.estimate.tick(now);
            server.calls.expire(now);
            server.handshakes.expire(now);
        });
        self.servers.retain(|server| {
            let in_use = server.estimate.held() + server.estimate.dialing > 0;
            match server.membership {
                Membership::Listed | Membership::Draining | Membership::LastResort => true,
                Membership::Remembered { until } => in_use || now < until,
                Membership::Forgotten => in_use,
            }
        });
    }

    /// The next listed server that is due for a probe, because it is avoided or its count is stale.
    pub fn next_probe(&mut self, now: Instant) -> Option<K> {
        let is_due = |(_, it): &Entry<'_, K>| {
            let is_worth_asking = it.avoided || !it.estimate.is_plain();
            it.probe_at <= now && it.membership == Membership::Listed && is_worth_asking
        };
        // Policies other than least connections also pick outside the sample.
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

    /// Whether `server` is listed as up.
    pub fn is_up(&self, server: &K) -> bool {
        self.get(server).is_some_and(|server| server.membership == Membership::Listed)
    }

    /// Whether every server is dialled with no handshake.
    pub fn is_all_plain(&self) -> bool {
        self.entries().all(|(_, server)| server.estimate.is_plain()) && self.entries().len() > 0
    }

    /// Whether any server is dialled with no handshake.
    pub fn has_plain(&self) -> bool {
        self.entries().any(|(_, server)| server.estimate.is_plain())
    }

    /// Whether `server` is believed to be at its cap.
    pub fn seems_full(&self, server: &K) -> bool {
        self.get(server).is_some_and(Candidate::seems_full)
    }

    /// The servers that have left the list, and still have sessions of this process.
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
}
