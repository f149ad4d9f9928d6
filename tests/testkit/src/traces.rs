//! A fleet under made-up traces of work, on a clock that ticks once a second.
//!
//! Measuring, reviewing and choosing what to move are the real code's. A server's record is a second old, and a large
//! fleet is read in samples. A client that is sent away comes back a second later, to the server whose count and
//! published surplus are the lowest. Requests take no longer on a busy server than on an idle one.

use std::f64::consts::TAU;
use std::mem;
use std::time::{Duration, Instant};

use fastrand::Rng;
use zklb_balance::{Answers, Count, Member, Rebalancer, Sampler, Usage, Work, in_shedding_order};
use zklb_protocols::{Meter, Rates};

const CONNECTIONS_PER_SERVER: usize = 50;
/// The fleet has this long to become level, before anything is measured.
const WARM_UP: u64 = 300;
const MAXIMUM_AGE: u64 = 60;
/// The time in seconds in which a drifting client's demand forgets its past.
const DRIFT: f64 = 600.0;
const BURST: u64 = 15;

/// How the clients' demands are spread, and how they change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trace {
    /// Lognormal, with a sigma of 1, and constant.
    Steady,
    /// The same, but each client's demand wanders.
    Drifting,
    /// Pareto, with a shape of 1.5 and at most 30 times the least. Each client draws a new demand now and then.
    HeavyTailed,
    /// As `Steady`, but a client is ten times as busy for 15 s, about every five minutes.
    Bursts,
    /// Uniform, and each client's demand rises and falls in a sine wave of its own, of 2 to 20 minutes.
    Waves,
    /// Nine clients in ten are nearly idle, and the others 25 times as busy. A client changes sides now and then.
    TwoKinds,
    /// As `Steady`, and one client has the work of three servers.
    Giant,
}

impl Trace {
    /// Every trace.
    pub const ALL: [Self; 7] = [
        Self::Steady,
        Self::Drifting,
        Self::HeavyTailed,
        Self::Waves,
        Self::TwoKinds,
        Self::Bursts,
        Self::Giant,
    ];
}

/// What keeps the fleet level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Balancer {
    /// zklb with `--balance work`.
    Work,
    /// Least connections.
    Connections,
    /// Least connections, and every client reconnects once a minute.
    MaximumAge,
}

/// What has been measured after the first five minutes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// The highest work over the mean, averaged over time.
    pub imbalance: f64,
    /// The lowest imbalance that any placement could have, since one client may have more work than the mean server.
    pub floor: f64,
    /// For each connection.
    pub moves_an_hour: f64,
}

struct Client {
    /// A standard normal variate, or for some traces a uniform one.
    draw: f64,
    bursts_until: u64,
    is_giant: bool,
    server: Option<usize>,
    opened_at: u64,
    meter: Meter,
}

struct Server {
    /// How long a unit of demand keeps it busy.
    cost: f64,
    clients: Vec<usize>,
    record: Member,
    surplus: f64,
    peers: Sampler<usize>,
    rebalancer: Rebalancer,
    review_at: f64,
    moved: u32,
}

struct Fleet {
    clients: Vec<Client>,
    servers: Vec<Server>,
    began: Instant,
    now: u64,
    rng: Rng,
}

/// Runs so many `servers`, whose speeds differ by up to a half, for `length`.
pub fn play(
    trace: Trace,
    balancer: Balancer,
    servers: usize,
    length: Duration,
    seed: u64,
) -> Outcome {
    // The demands have a generator of their own, so that they are the same for every balancer.
    let mut demands = Rng::with_seed(seed);
    let mut fleet = Fleet::new(trace, servers, &mut demands);
    let mut outcome = Outcome::default();
    for now in 0..WARM_UP + length.as_secs() {
        fleet.now = now;
        let placed = fleet.place();
        let (imbalance, floor) = fleet.work(trace, &mut demands);
        match balancer {
            Balancer::Work => fleet.rebalance(),
            Balancer::Connections => {}
            Balancer::MaximumAge => fleet.expire(),
        }
        if now >= WARM_UP {
            outcome.imbalance += imbalance / length.as_secs_f64();
            outcome.floor += floor / length.as_secs_f64();
            outcome.moves_an_hour +=
                placed as f64 / fleet.clients.len() as f64 * 3600.0 / length.as_secs_f64();
        }
    }
    outcome
}

fn normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos()
}

impl Client {
    fn next_demand(&mut self, trace: Trace, now: u64, rng: &mut Rng) -> f64 {
        match trace {
            Trace::Drifting => {
                self.draw += (2.0 / DRIFT).sqrt() * normal(rng) - self.draw / DRIFT;
            }
            Trace::HeavyTailed if now == 0 || rng.f64() < DRIFT.recip() => self.draw = rng.f64(),
            Trace::TwoKinds if now == 0 || rng.f64() < DRIFT.recip() => self.draw = rng.f64(),
            Trace::Waves if now == 0 => self.draw = rng.f64(),
            Trace::Bursts if rng.u64(..20 * BURST) == 0 => self.bursts_until = now + BURST,
            _ => {}
        }
        match trace {
            Trace::HeavyTailed => self.draw.powf(-1.5_f64.recip()).min(30.0),
            Trace::TwoKinds if self.draw < 0.1 => 25.0,
            Trace::TwoKinds => 1.0,
            Trace::Waves => {
                // Later digits of the draw serve as further random numbers.
                let [period, phase] = [1e3, 1e6].map(|shift| (self.draw * shift).fract());
                let turns = now as f64 / (120.0 + 1080.0 * period) + phase;
                self.draw * (1.0 + (TAU * turns).sin())
            }
            _ if self.is_giant => 3.0 * CONNECTIONS_PER_SERVER as f64 * 0.5_f64.exp(),
            _ if now < self.bursts_until => 10.0 * self.draw.exp(),
            _ => self.draw.exp(),
        }
    }

    fn age(&self, now: u64) -> Duration {
        Duration::from_secs(now + 1 - self.opened_at)
    }
}

impl Fleet {
    fn new(trace: Trace, servers: usize, rng: &mut Rng) -> Self {
        let client = |number| Client {
            draw: normal(rng),
            bursts_until: 0,
            is_giant: trace == Trace::Giant && number == 0,
            server: None,
            opened_at: 0,
            meter: Meter::default(),
        };
        let clients = Vec::from_iter((0..servers * CONNECTIONS_PER_SERVER).map(client));
        let server = |id| {
            let mut peers = Sampler::for_reviews();
            peers.list((0..servers).collect(), rng);
            let mut rebalancer = Rebalancer::for_reconnects();
            rebalancer.set_fleet(servers);
            Server {
                cost: 0.8 + 0.4 * rng.f64(),
                clients: Vec::new(),
                record: Member {
                    id: id as u64,
                    count: Count::default(),
                    cap: u32::MAX,
                    work: None,
                },
                surplus: 0.0,
                peers,
                rebalancer,
                review_at: rng.f64(),
                moved: 0,
            }
        };
        let servers = Vec::from_iter((0..servers).map(server));
        Self { clients, servers, began: Instant::now(), now: 0, rng: rng.fork() }
    }

    /// Gives a server to each client that has none, and returns how many those were.
    fn place(&mut self) -> usize {
        let mut waiting =
            Vec::from_iter((0..self.clients.len()).filter(|it| self.clients[*it].server.is_none()));
        self.rng.shuffle(&mut waiting);
        for &number in &waiting {
            let load = |it: &Server| it.clients.len() as f64 + it.surplus;
            let loads = self.servers.iter().map(|it| load(it) + self.rng.f64()).enumerate();
            let (chosen, _) = loads.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
            self.servers[chosen].clients.push(number);
            let client = &mut self.clients[number];
            client.server = Some(chosen);
            client.opened_at = self.now;
            client.meter = Meter::default();
        }
        waiting.len()
    }

    /// Does a second's work, and returns the highest server's over the mean, and its floor.
    fn work(&mut self, trace: Trace, demands: &mut Rng) -> (f64, f64) {
        let mut heaviest = 0.0_f64;
        let mut totals = vec![0.0; self.servers.len()];
        for client in &mut self.clients {
            let server = client.server.unwrap();
            let demand = client.next_demand(trace, self.now, demands);
            heaviest = heaviest.max(demand);
            let work = demand * self.servers[server].cost;
            // Requests come at random, so a second's measure is off by a fifth.
            let measured = work * (1.0 + 0.7 * (self.rng.f64() - 0.5));
            client.meter.add(measured, client.age(self.now) - Duration::from_millis(500));
            totals[server] += work;
        }
        let mean = totals.iter().sum::<f64>() / totals.len() as f64;
        let least_cost = self.servers.iter().map(|it| it.cost).fold(f64::MAX, f64::min);
        (totals.into_iter().fold(0.0, f64::max) / mean, (heaviest * least_cost / mean).max(1.0))
    }

    fn expire(&mut self) {
        for number in
            (self.now % MAXIMUM_AGE..self.clients.len() as u64).step_by(MAXIMUM_AGE as usize)
        {
            self.send_away(number as usize);
        }
    }

    fn send_away(&mut self, number: usize) {
        let server = &mut self.servers[self.clients[number].server.take().unwrap()];
        server.clients.retain(|it| *it != number);
        server.moved += 1;
    }

    fn rates(&self, client: usize) -> Rates {
        self.clients[client].meter.rates(self.clients[client].age(self.now))
    }

    fn member(&self, id: usize) -> Member {
        let server = &self.servers[id];
        let Rates { lasting, recent, .. } = server.clients.iter().map(|it| self.rates(*it)).sum();
        let count = Count { connections: server.clients.len() as u32, ..Count::default() };
        Member {
            count,
            work: Some(Work { lasting, recent, is_lower_bound: false }),
            ..server.record
        }
    }

    fn rebalance(&mut self) {
        for id in 0..self.servers.len() {
            if self.servers[id].review_at <= self.now as f64 {
                self.review(id);
            }
        }
        for id in 0..self.servers.len() {
            self.servers[id].record = self.member(id);
            self.servers[id].surplus = self.servers[id].rebalancer.surplus().round();
        }
    }

    fn review(&mut self, id: usize) {
        let own = self.member(id);
        let sample =
            self.servers[id].peers.draw(&mut self.rng).into_iter().filter(|(peer, _)| *peer != id);
        let (loads, peers): (Vec<_>, Vec<_>) = sample
            .map(|(peer, represents)| {
                let Server { record, surplus, .. } = self.servers[peer];
                ((peer, f64::from(record.count.connections) + surplus), (record, represents))
            })
            .unzip();
        let usage = |client: &usize| {
            let age = self.clients[*client].age(self.now);
            (*client, Usage { age, work: self.rates(*client).lasting, ..Usage::default() })
        };
        let usages = Vec::from_iter(self.servers[id].clients.iter().map(usage));

        let server = &mut self.servers[id];
        server.peers.seen(loads);
        let answers = Answers { moved: mem::take(&mut server.moved), ..Answers::default() };
        let now = self.began + Duration::from_secs(self.now);
        let plan = server.rebalancer.review(own, peers, answers, 0.01, now, &mut self.rng);
        server.review_at += server.rebalancer.period(&mut self.rng).as_secs_f64();
        let Some(plan) = plan else { return };
        let chosen = match plan.trim {
            Some(trim) => trim.choose(usages, 0.0, |_| true, &mut self.rng),
            None => in_shedding_order(usages).collect(),
        };
        for client in chosen.into_iter().take((own.count.connections - plan.target) as usize) {
            self.send_away(client);
        }
    }
}
