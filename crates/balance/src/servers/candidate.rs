//! All that one client process knows of one server.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64;
use zklb_net::Backoff;

use crate::count::Count;
use crate::faults::breaker::{Breaker, BreakerMode};
use crate::servers::estimate::LoadEstimate;
use crate::servers::ewma::Ewma;

/// A count this old is refreshed by a probe. That keeps a fixed list balanced, and a client during a ZooKeeper
/// outage.
const STALE_AFTER: Duration = Duration::from_secs(5);
/// The pauses between probes of a server that does not answer.
const PROBE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(4));

/// The order in which servers are asked. A policy orders only the servers within one tier. The `Remote` tiers hold
/// the servers outside the client's zone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    /// Listed, and believed to have room.
    Eligible,
    EligibleRemote,
    /// Listed, but believed to be at its cap.
    SeemsFull,
    SeemsFullRemote,
    /// Listed, but it fell silent, is stopping, failed a dial or answered late.
    Avoided,
    AvoidedRemote,
    /// It left the list without being seen to drain, or only its observer is stopping.
    Remembered,
    /// Draining, forgotten, or shut out by its breaker.
    #[default]
    Never,
}

impl Tier {
    /// The tiers that a pick may ask, best first.
    pub(crate) const ASKED: [Self; 7] = [
        Self::Eligible,
        Self::EligibleRemote,
        Self::SeemsFull,
        Self::SeemsFullRemote,
        Self::Avoided,
        Self::AvoidedRemote,
        Self::Remembered,
    ];

    pub(crate) fn is_eligible(self) -> bool {
        self <= Self::EligibleRemote
    }
}

/// What a pick reads of every server. It is computed when the server changes, and not at each pick.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Summary {
    /// The server's tier when breakers are ignored, and when they apply.
    tiers: [Tier; 2],
    connections: u32,
    /// The connections and any surplus.
    pub(crate) size: f64,
    load: f64,
    /// The load without this process's dials in flight.
    pub(crate) settled_load: f64,
    pub(crate) capacity: f64,
    /// The load that one session adds.
    pub(crate) step: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Membership {
    Listed,
    Draining,
    /// Listed as draining only because its observer is stopping.
    LastResort,
    /// The server has left the list without being seen to drain, which may be ZooKeeper's mistake.
    Remembered {
        until: Instant,
    },
    /// The server is never dialled, and is dropped when this process's last connection to it ends.
    Forgotten,
}

/// A server, as a policy sees it.
#[derive(Debug)]
pub struct Candidate {
    pub(crate) summary: Summary,
    address: String,
    pub(crate) address_hash: u64,
    pub(crate) zone: Option<String>,
    /// Whether the server is outside the zone that the client prefers.
    pub(crate) is_remote: bool,
    pub(crate) membership: Membership,
    pub(crate) incarnation: u64,
    pub(crate) cap: Option<u32>,
    /// What is added to its count, so that the count stands for its work.
    pub(crate) surplus: i32,
    /// Whether the server's last answer was "full". That is the only sign of a cap that is not published.
    pub(crate) said_full: bool,
    pub(crate) estimate: LoadEstimate,
    /// How many sessions this process has proposed to the server.
    pub(crate) proposals: u64,
    pub(crate) breaker: Breaker,
    pub(crate) calls: Ewma,
    pub(crate) handshakes: Ewma,
    pub(crate) avoided: bool,
    pub(crate) probe_at: Instant,
    unanswered_probes: u32,
}

impl Candidate {
    /// The server's `host:port`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The server's zone, if it publishes one.
    pub fn zone(&self) -> Option<&str> {
        self.zone.as_deref()
    }

    /// The server's connections from all clients, as far as this client knows.
    pub fn connections(&self) -> u32 {
        self.summary.connections
    }

    /// The server's capacity relative to its peers.
    pub fn weight(&self) -> NonZeroU32 {
        self.count().weight
    }

    /// Connections per weight. The weight is scaled down during a slow start. If the server is balanced by work, its
    /// connections count for as many mean ones as do that work.
    pub fn load(&self) -> f64 {
        self.summary.load
    }

    /// The moving average of this client's call times on the server, if it has made any call in the last minute. A
    /// sample loses half its weight every 3 s.
    pub fn round_trip(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.calls.seconds()?).ok()
    }

    /// A server that the list does not have.
    pub(crate) fn unlisted(
        address: String,
        membership: Membership,
        plain: bool,
        now: Instant,
    ) -> Self {
        let mut server = Self { membership, ..Self::new(address, now) };
        server.estimate.set_plain(plain);
        server
    }

    pub(crate) fn new(address: String, now: Instant) -> Self {
        Self {
            summary: Summary::default(),
            address_hash: xxh3_64(address.as_bytes()),
            address,
            zone: None,
            is_remote: false,
            membership: Membership::Listed,
            incarnation: 0,
            cap: None,
            surplus: 0,
            said_full: false,
            estimate: LoadEstimate::default(),
            proposals: 0,
            breaker: Breaker::new(BreakerMode::Auto, now),
            calls: Ewma::default(),
            handshakes: Ewma::default(),
            avoided: false,
            probe_at: now + STALE_AFTER,
            unanswered_probes: 0,
        }
    }

    pub(crate) fn count(&self) -> Count {
        self.estimate.expected()
    }

    /// `count`, as it stands for the server's work.
    fn by_work(&self, count: Count) -> Count {
        Count { connections: count.connections.saturating_add_signed(self.surplus), ..count }
    }

    pub(crate) fn is_listed(&self) -> bool {
        matches!(self.membership, Membership::Listed | Membership::Draining)
    }

    pub(crate) fn seems_full(&self) -> bool {
        self.said_full || self.cap.is_some_and(|cap| self.count().connections >= cap)
    }

    pub(crate) fn tier(&self, breakers_apply: bool) -> Tier {
        self.summary.tiers[usize::from(breakers_apply)]
    }

    /// Applies `change`, and then recomputes the summary.
    pub(crate) fn change<T>(&mut self, change: impl FnOnce(&mut Self) -> T) -> T {
        let outcome = change(self);
        let count = self.count();
        let seems_full = self.seems_full();
        let either = |local, remote| if self.is_remote { remote } else { local };
        let tier = match self.membership {
            Membership::Listed if self.avoided => either(Tier::Avoided, Tier::AvoidedRemote),
            Membership::Listed if seems_full => either(Tier::SeemsFull, Tier::SeemsFullRemote),
            Membership::Listed => either(Tier::Eligible, Tier::EligibleRemote),
            Membership::LastResort | Membership::Remembered { .. } => Tier::Remembered,
            Membership::Draining | Membership::Forgotten => Tier::Never,
        };
        self.summary = Summary {
            tiers: [tier, if self.breaker.admits_session() { tier } else { Tier::Never }],
            connections: count.connections,
            size: self.by_work(count).connections.into(),
            load: self.by_work(count).load(),
            settled_load: self.by_work(self.estimate.settled()).load(),
            capacity: count.capacity(),
            step: count.step(),
        };
        outcome
    }

    /// Drops what was learned of the previous process at this address.
    pub(crate) fn restart(&mut self, incarnation: u64, now: Instant) {
        self.incarnation = incarnation;
        self.breaker = Breaker::new(self.breaker.mode(), now);
        self.calls = Ewma::default();
        self.handshakes = Ewma::default();
        self.estimate.forget_others();
        self.trust(now);
    }

    /// Records the count in the server's record.
    pub(crate) fn read(&mut self, count: Count, age: Duration, now: Instant) {
        self.estimate.read(count, age, now);
        self.said_full = false;
        if !self.avoided {
            self.trust(now);
        }
    }

    /// Stops avoiding the server, and puts off its next probe until its count is stale.
    pub(crate) fn trust(&mut self, now: Instant) {
        self.avoided = false;
        self.unanswered_probes = 0;
        self.probe_at = now + STALE_AFTER;
    }

    pub(crate) fn avoid(&mut self, now: Instant) {
        if !self.avoided {
            self.avoided = true;
            self.probe_at = now + PROBE_BACKOFF.nth(0);
        }
    }

    /// If the server is avoided, has it probed at once, and soon again if that fails.
    pub(crate) fn hasten_probe(&mut self, now: Instant) {
        if self.avoided {
            self.probe_at = now;
            self.unanswered_probes = 0;
        }
    }

    /// Records that a probe is being sent, and schedules the next in case it goes unanswered.
    pub(crate) fn probe(&mut self, now: Instant) {
        self.unanswered_probes = self.unanswered_probes.saturating_add(1);
        self.probe_at = now + PROBE_BACKOFF.nth(self.unanswered_probes);
    }
}
