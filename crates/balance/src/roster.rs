//! What one client process knows of the servers: who is listed, how loaded, and who to avoid.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::belief::Belief;
use crate::count::Count;

/// How long a server that left the list without draining is kept as a last resort.
const REMEMBER_FOR: Duration = Duration::from_secs(5 * 60);
/// With no directory to read, a count this old is worth a probe.
const STALE_AFTER: Duration = Duration::from_secs(5);
const FIRST_PROBE_AFTER: Duration = Duration::from_millis(250);
const MAX_DOUBLINGS: u32 = 4;

/// A server as the directory shows it.
#[derive(Clone, Debug)]
pub struct Listing<K> {
    /// Its address.
    pub server: K,
    /// Changes when the address is registered anew.
    pub incarnation: u64,
    /// Its published count, if it publishes one.
    pub count: Option<Count>,
    /// The most connections that it takes.
    pub cap: Option<u32>,
    /// Whether it is on its way out.
    pub draining: bool,
}

impl<K> Listing<K> {
    /// A server of which nothing but the address is known.
    pub fn new(server: K) -> Self {
        Self { server, incarnation: 0, count: None, cap: None, draining: false }
    }
}

/// The order in which servers are worth asking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    Eligible,
    SeemsFull,
    Avoided,
    Remembered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    Listed,
    Draining,
    Remembered {
        until: Instant,
    },
    /// Kept only until our last connection to it has been given back.
    Forgotten,
}

#[derive(Debug)]
struct Server {
    standing: Standing,
    incarnation: u64,
    cap: Option<u32>,
    belief: Belief,
    avoided: bool,
    probe_at: Instant,
    unanswered_probes: u32,
}

impl Server {
    fn new(now: Instant) -> Self {
        Self {
            standing: Standing::Listed,
            incarnation: 0,
            cap: None,
            belief: Belief::default(),
            avoided: false,
            probe_at: now + STALE_AFTER,
            unanswered_probes: 0,
        }
    }

    fn trust(&mut self, now: Instant) {
        (self.avoided, self.unanswered_probes, self.probe_at) = (false, 0, now + STALE_AFTER);
    }

    fn rank(&self) -> Option<Rank> {
        let seems_full = self.cap.is_some_and(|cap| self.belief.expected().connections >= cap);
        match self.standing {
            Standing::Listed if self.avoided => Some(Rank::Avoided),
            Standing::Listed if seems_full => Some(Rank::SeemsFull),
            Standing::Listed => Some(Rank::Eligible),
            Standing::Remembered { .. } => Some(Rank::Remembered),
            Standing::Draining | Standing::Forgotten => None,
        }
    }
}

/// The servers, by address `K`. All sessions of a process share one roster, so what one of them
/// finds out spares the others.
#[derive(Debug)]
pub struct Roster<K> {
    servers: BTreeMap<K, Server>,
}

impl<K> Default for Roster<K> {
    fn default() -> Self {
        Self { servers: BTreeMap::new() }
    }
}

impl<K: Ord + Clone> Roster<K> {
    /// Takes in the whole directory.
    pub fn list(&mut self, listings: impl IntoIterator<Item = Listing<K>>, now: Instant) {
        for server in self.servers.values_mut() {
            server.standing = match server.standing {
                Standing::Listed => Standing::Remembered { until: now + REMEMBER_FOR },
                Standing::Draining => Standing::Forgotten,
                gone => gone,
            };
        }
        for listing in listings {
            let server = self.servers.entry(listing.server).or_insert_with(|| Server::new(now));
            if server.incarnation != listing.incarnation {
                server.incarnation = listing.incarnation;
                server.belief.forget_others();
                server.trust(now);
            }
            server.standing = if listing.draining { Standing::Draining } else { Standing::Listed };
            server.cap = listing.cap;
            if let Some(count) = listing.count {
                server.belief.learn(count);
                if !server.avoided {
                    server.trust(now);
                }
            }
        }
    }

    /// Forgets the servers that have been unlisted and unused for some minutes.
    pub fn expire(&mut self, now: Instant) {
        self.servers.retain(|_, server| {
            let in_use = server.belief.held + server.belief.dialing > 0;
            match server.standing {
                Standing::Listed | Standing::Draining => true,
                Standing::Remembered { until } => in_use || now < until,
                Standing::Forgotten => in_use,
            }
        });
    }

    /// A handshake with `server` begins. It ends with [`Self::landed`] or [`Self::gave_up`].
    pub fn dialing(&mut self, server: &K) {
        self.update(server, |server| server.belief.dialing += 1);
    }

    /// A handshake ended without a session.
    pub fn gave_up(&mut self, server: &K) {
        self.update(server, |server| server.belief.dialing -= 1);
    }

    /// A handshake ended with a session, which lasts until [`Self::closed`].
    pub fn landed(&mut self, server: &K) {
        self.gave_up(server);
        self.update(server, |server| server.belief.held += 1);
    }

    /// A session ended.
    pub fn closed(&mut self, server: &K) {
        self.update(server, |server| server.belief.held -= 1);
    }

    /// The server itself told its count, so it is also alive.
    pub fn heard(&mut self, server: &K, count: Count, now: Instant) {
        // The fault may have been on our side. Unless the rest are asked now, the first server to
        // answer would be the only eligible one, and get every waiting session.
        if self.servers.get(server).is_some_and(|server| server.avoided) {
            self.servers
                .values_mut()
                .filter(|other| other.avoided)
                .for_each(|other| other.probe_at = now);
        }
        self.update(server, |server| {
            server.belief.learn(count);
            server.trust(now);
        });
    }

    /// The server is late, silent or stopping. It is asked last until it is heard again.
    pub fn avoid(&mut self, server: &K, now: Instant) {
        self.update(server, |server| {
            if !server.avoided {
                (server.avoided, server.probe_at) = (true, now + FIRST_PROBE_AFTER);
            }
        });
    }

    /// A dial failed. The server is avoided, or forgotten if it was only remembered.
    pub fn failed(&mut self, server: &K, now: Instant) {
        self.avoid(server, now);
        self.update(server, |server| {
            if let Standing::Remembered { .. } = server.standing {
                server.standing = Standing::Forgotten;
            }
        });
    }

    /// A listed server to ask for its count in the background, where no session waits on it: one
    /// that is avoided, or whose count has gone stale.
    pub fn next_probe(&mut self, now: Instant) -> Option<K> {
        let (key, server) = (self.servers.iter_mut())
            .filter(|(_, server)| server.standing == Standing::Listed && server.probe_at <= now)
            .min_by_key(|(_, server)| server.probe_at)?;
        server.unanswered_probes = MAX_DOUBLINGS.min(server.unanswered_probes + 1);
        server.probe_at = now + FIRST_PROBE_AFTER * (1 << server.unanswered_probes);
        Some(key.clone())
    }

    /// How many connections `server` is believed to have from other processes.
    pub fn others(&self, server: &K) -> u32 {
        self.servers.get(server).map_or(0, |server| server.belief.others())
    }

    /// Each server that is listed or in use, with the number of our sessions on it.
    pub fn sessions(&self) -> impl Iterator<Item = (&K, u32)> {
        (self.servers.iter())
            .filter(|(_, server)| server.standing == Standing::Listed || server.belief.held > 0)
            .map(|(key, server)| (key, server.belief.held))
    }

    /// Each server that may be asked, with its expected count.
    pub(crate) fn ranked(&self) -> impl Iterator<Item = (&K, Rank, Count)> {
        (self.servers.iter())
            .filter_map(|(key, server)| Some((key, server.rank()?, server.belief.expected())))
    }

    fn update(&mut self, server: &K, change: impl FnOnce(&mut Server)) {
        if let Some(server) = self.servers.get_mut(server) {
            change(server);
        }
    }
}
