//! What the links between hosts do to segments.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use fastrand::Rng;
use turmoil::Sim;

/// Linux sends a lost segment again after this long, at the soonest.
const RETRANSMISSION: Duration = Duration::from_millis(200);

/// The network while nothing is partitioned.
#[derive(Clone, Copy, Debug)]
pub struct Network {
    /// The least time that a segment takes. Most take a little more.
    pub latency: Duration,
    /// No segment takes more than this multiple of the least time.
    pub slowest: u32,
    /// The chance that a link loses what it is given in one tick. TCP shows that as a delay.
    pub loss: f64,
    /// The writes that a connection holds unread before its writer has to wait.
    pub window: usize,
}

impl Network {
    pub const LAN: Self =
        Self { latency: Duration::from_millis(1), slowest: 3, loss: 0.0, window: 4096 };

    /// Anything from a LAN to a lossy link between regions.
    pub fn random(rng: &mut Rng) -> Self {
        let latency = Duration::from_millis(rng.choice([1, 2, 5, 10, 20]).unwrap());
        Self { latency, loss: rng.choice([0.0, 0.001, 0.01]).unwrap(), ..Self::LAN }
    }

    /// The step of the simulation. A host's own timers still ring to the millisecond.
    pub(crate) fn tick(self) -> Duration {
        self.latency.min(Duration::from_millis(5))
    }

    pub(crate) fn max_latency(self) -> Duration {
        self.latency * self.slowest
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a latency of {:?}, and {}% loss", self.latency, self.loss * 100.0)
    }
}

/// What a partition between a host and its peer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partition {
    /// Nothing arrives until it heals, and then everything does, as TCP sends it again.
    Both,
    /// Only what the host sends is held back.
    Outbound,
    /// Only what the host receives is held back.
    Inbound,
    /// Dials are refused, and segments are dropped for good, as by a firewall that has forgotten its connections.
    Reject,
}

/// Keeps turmoil's links as the script wants them.
pub(crate) struct Links {
    network: Network,
    rng: Rng,
    all: Vec<(IpAddr, IpAddr)>,
    partitions: BTreeMap<(IpAddr, IpAddr), Partition>,
    /// The links that lose what they are given in this tick.
    lossy: Vec<(IpAddr, IpAddr)>,
    hosts: BTreeSet<IpAddr>,
}

impl Links {
    pub(crate) fn new(network: Network, rng: Rng) -> Self {
        Self {
            network,
            rng,
            all: Vec::new(),
            partitions: BTreeMap::new(),
            lossy: Vec::new(),
            hosts: BTreeSet::new(),
        }
    }

    pub(crate) fn add_host(&mut self, host: IpAddr) {
        self.all.extend(self.hosts.iter().map(|other| (*other, host)));
        self.hosts.insert(host);
    }

    /// A link has one partition at a time for each of its two hosts. Both then apply.
    pub(crate) fn set(
        &mut self,
        sim: &Sim<'_>,
        host: IpAddr,
        peer: IpAddr,
        partition: Option<Partition>,
    ) {
        match partition {
            Some(partition) => self.partitions.insert((host, peer), partition),
            None => self.partitions.remove(&(host, peer)),
        };
        let in_force = [(host, peer), (peer, host)].map(|link| self.partitions.get(&link).copied());
        if in_force.contains(&Some(Partition::Reject)) {
            sim.partition(host, peer);
        } else if in_force == [None, None] {
            sim.release(host, peer);
        } else {
            sim.hold(host, peer);
        }
    }

    pub(crate) fn before_step(&mut self, sim: &Sim<'_>) {
        for (a, b) in self.lossy.drain(..) {
            sim.set_link_latency(a, b, self.network.latency);
            sim.set_link_max_message_latency(a, b, self.network.max_latency());
        }
        if self.network.loss > 0.0 {
            self.lossy.extend(self.all.iter().filter(|_| self.rng.f64() < self.network.loss));
            self.lossy.iter().for_each(|&(a, b)| sim.set_link_latency(a, b, RETRANSMISSION));
        }
        // turmoil holds a link both ways, so what may pass a one-way partition is let through by hand.
        if self.partitions.values().any(|it| matches!(it, Partition::Outbound | Partition::Inbound))
        {
            sim.links(|links| {
                for link in links.filter(|link| self.is_partitioned(link.pair())) {
                    link.filter(|sent| self.passes(sent.pair().0.ip(), sent.pair().1.ip()))
                        .for_each(|sent| sent.deliver());
                }
            });
        }
    }

    fn is_partitioned(&self, (a, b): (IpAddr, IpAddr)) -> bool {
        self.partitions.contains_key(&(a, b)) || self.partitions.contains_key(&(b, a))
    }

    fn passes(&self, from: IpAddr, to: IpAddr) -> bool {
        self.partitions.get(&(from, to)).is_none_or(|it| *it == Partition::Inbound)
            && self.partitions.get(&(to, from)).is_none_or(|it| *it == Partition::Outbound)
    }
}
