use fastrand::Rng;

use super::*;
use crate::tests::count;
use crate::{Answers, Member, Rebalancer};

/// Where a client lands, given the counts and the server that it has left.
type Balancer = fn(&[u32], usize, &mut Rng) -> usize;

const LEAST_CONNECTIONS: Balancer =
    |counts, _, _| (0..counts.len()).min_by_key(|it| counts[*it]).unwrap();
const RANDOM: Balancer = |counts, _, rng| rng.usize(..counts.len());
const STICKY: Balancer = |_, left, _| left;

/// Servers that review once a second, each at a moment of its own, and clients that pause before they reconnect.
struct Fleet {
    counts: Vec<u32>,
    servers: Vec<(Rebalancer, Answers)>,
    /// When each is back, and the server that it has left.
    away: Vec<(Instant, usize)>,
    balancer: Balancer,
    pause_ms: std::ops::Range<u64>,
    now: Instant,
    rng: Rng,
}

impl Fleet {
    fn new(counts: &[u32], balancer: Balancer, pause_ms: std::ops::Range<u64>, seed: u64) -> Self {
        let servers =
            counts.iter().map(|_| (Rebalancer::for_reconnects(), Answers::default())).collect();
        let now = Instant::now();
        let rng = Rng::with_seed(seed);
        Self { counts: counts.into(), servers, away: Vec::new(), balancer, pause_ms, now, rng }
    }

    /// Returns how many were asked to leave.
    fn run(&mut self, seconds: usize) -> u32 {
        (0..seconds * self.counts.len()).map(|turn| self.review(turn % self.counts.len())).sum()
    }

    fn review(&mut self, own: usize) -> u32 {
        self.now += Duration::from_secs(1) / self.counts.len() as u32;
        for (_, left) in self.away.extract_if(.., |(back, _)| *back <= self.now) {
            let server = (self.balancer)(&self.counts, left, &mut self.rng);
            self.counts[server] += 1;
        }
        let member = |id: usize| Member {
            id: id as u64,
            count: count(self.counts[id], 1),
            cap: u32::MAX,
            work: None,
        };
        let peers = (0..self.counts.len()).filter(|id| *id != own).map(|id| (member(id), 1.0));
        let (rebalancer, answers) = &mut self.servers[own];
        let plan = rebalancer.review(member(own), peers, *answers, 0.01, self.now, &mut self.rng);
        answers.moved = plan.map_or(0, |plan| self.counts[own] - plan.target);
        self.counts[own] -= answers.moved;
        let back = |_| (self.now + Duration::from_millis(self.rng.u64(self.pause_ms.clone())), own);
        self.away.extend((0..answers.moved).map(back));
        answers.moved
    }

    fn spread(&self) -> u32 {
        self.counts.iter().max().unwrap() - self.counts.iter().min().unwrap()
    }
}

#[test]
fn only_the_excess_leaves_though_clients_take_seconds_to_come_back() {
    for seed in 0..50 {
        let mut fleet = Fleet::new(&[134, 133, 133, 0], LEAST_CONNECTIONS, 1000..8000, seed);
        assert_eq!((fleet.run(60), fleet.spread()), (100, 0));
    }
}

#[test]
fn behind_a_random_balancer_it_takes_a_few_rounds() {
    for (seed, counts) in (0..100).zip([[20, 20, 20, 0], [1000, 1000, 1000, 0]].iter().cycle()) {
        let mut fleet = Fleet::new(counts, RANDOM, 0..100, seed);
        fleet.run(45);
        assert!(fleet.spread() <= 2.max(counts[0] / 100), "{seed}: {:?}", fleet.counts);
    }
}

#[test]
fn behind_a_sticky_balancer_it_gives_up_and_tries_again_rarely_and_with_few() {
    let mut fleet = Fleet::new(&[1000, 1000, 1000, 0], STICKY, 1000..3000, 1);
    assert!(fleet.run(10) < 3 * 2 * 250);
    fleet.run(3600);
    let in_an_hour = fleet.run(3600);
    assert!((1..3 * 4 * 4 * MIN_RETURNS).contains(&in_an_hour), "{in_an_hour}");

    fleet.balancer = LEAST_CONNECTIONS;
    fleet.run(1000);
    assert!(fleet.spread() <= 8, "{:?}", fleet.counts);
}

#[test]
fn nobody_is_asked_while_the_fleet_fills() {
    let mut fleet = Fleet::new(&[0, 0, 0], LEAST_CONNECTIONS, 0..1, 1);
    for _ in 0..10 {
        fleet.counts = vec![fleet.counts[1] + 25, fleet.counts[1] + 15, fleet.counts[1] + 15];
        assert_eq!(fleet.run(1), 0);
    }
}
