use fastrand::Rng;

use super::*;
use crate::tests::count;

const BALANCERS: usize = 4;
/// A tick is 10 ms.
const TICKS_PER_REVIEW: usize = 100;

/// Servers behind balancers that each follow HAProxy's `leastconn`.
struct Fleet {
    servers: Vec<Server>,
    ticks_per_check: usize,
    tick: usize,
    rng: Rng,
}

#[derive(Clone)]
struct Server {
    weight: u32,
    direct: u32,
    steering: Steering,
    percent: u8,
    /// Each balancer's connections to it, and the weight that the balancer has last heard.
    balanced: [(u32, u8); BALANCERS],
}

impl Server {
    fn new(weight: u32, direct: u32) -> Self {
        Self {
            weight,
            direct,
            steering: Steering::default(),
            percent: 100,
            balanced: [(0, 100); BALANCERS],
        }
    }

    fn member(&self) -> Member {
        let connections = self.direct + self.balanced.iter().map(|it| it.0).sum::<u32>();
        Member { id: 0, count: count(connections, self.weight), cap: u32::MAX, work: None }
    }
}

impl Fleet {
    /// Eight servers, of which the first has 200 direct connections.
    fn lopsided(check_every_ms: usize, seed: u64) -> Self {
        let mut servers = vec![Server::new(1, 0); 8];
        servers[0].direct = 200;
        Self { servers, ticks_per_check: check_every_ms / 10, tick: 0, rng: Rng::with_seed(seed) }
    }

    /// Has so many connections open and close in each tick, and returns the widest spread of loads at a whole second.
    fn run(&mut self, seconds: usize, opening: usize, closing: usize) -> f64 {
        let mut widest = 0f64;
        for _ in 0..seconds {
            for _ in 0..TICKS_PER_REVIEW {
                self.tick += 1;
                self.review_and_check();
                (0..closing).for_each(|_| self.close());
                (0..opening).for_each(|_| self.open());
            }
            widest = widest.max(self.spread());
        }
        widest
    }

    fn review_and_check(&mut self) {
        let members = Vec::from_iter(self.servers.iter().map(|server| (server.member(), 1.0)));
        for (index, server) in self.servers.iter_mut().enumerate() {
            if (self.tick + 37 * index).is_multiple_of(TICKS_PER_REVIEW) {
                let mut peers = members.clone();
                server.percent = server.steering.review(peers.remove(index).0, &peers);
            }
            for (balancer, (_, heard)) in server.balanced.iter_mut().enumerate() {
                if (self.tick + 23 * index + 7 * balancer).is_multiple_of(self.ticks_per_check) {
                    *heard = server.percent;
                }
            }
        }
    }

    fn open(&mut self) {
        let balancer = self.rng.usize(..BALANCERS);
        let key = |it: &&mut (u32, u8)| (it.0 + 1) * 1_000_000 / u32::from(it.1);
        self.servers
            .iter_mut()
            .map(|server| &mut server.balanced[balancer])
            .min_by_key(key)
            .unwrap()
            .0 += 1;
    }

    fn close(&mut self) {
        let all =
            self.servers.iter().flat_map(|server| server.balanced).map(|it| it.0).sum::<u32>();
        let mut which = self.rng.u32(..all);
        for (open, _) in self.servers.iter_mut().flat_map(|server| &mut server.balanced) {
            match which.checked_sub(*open) {
                Some(rest) => which = rest,
                None => return *open -= 1,
            }
        }
    }

    fn spread(&self) -> f64 {
        let loads = || self.servers.iter().map(|server| server.member().count.load());
        loads().fold(0.0, f64::max) - loads().fold(f64::MAX, f64::min)
    }
}

#[test]
fn direct_connections_are_made_up_for_and_the_fleet_then_stays_level() {
    for (check_every_ms, seed) in
        [500, 1000, 2000].into_iter().flat_map(|it| [(it, 1), (it, 2), (it, 3)])
    {
        let mut fleet = Fleet::lopsided(check_every_ms, seed);
        fleet.run(3, 0, 0);
        fleet.run(20, 1, 0);
        let arrived = fleet.spread();
        let growing = fleet.run(60, 1, 0);
        fleet.run(30, 0, 0);
        let churning = fleet.run(120, 1, 1);
        assert!(
            arrived.max(growing).max(churning) <= 30.0,
            "{check_every_ms} ms: {arrived}, {growing}, {churning}"
        );
    }
}

#[test]
fn the_weight_comes_back_when_the_direct_connections_go() {
    let mut fleet = Fleet::lopsided(1000, 1);
    fleet.run(30, 1, 0);
    fleet.servers[0].direct = 0;
    fleet.run(20, 1, 1);
    let widest = fleet.run(60, 1, 1);
    assert!(widest <= 30.0 && fleet.servers.iter().all(|server| server.percent >= 90), "{widest}");
}

#[test]
fn a_gap_that_the_balancer_sees_for_itself_changes_no_weight() {
    let mut fleet = Fleet::lopsided(1000, 1);
    fleet.servers[0].direct = 0;
    fleet.run(20, 1, 0);
    fleet.servers[0] = Server::new(1, 0);
    fleet.run(60, 0, 0);
    assert!(fleet.servers.iter().all(|server| server.percent == 100));
    fleet.run(5, 1, 0);
    let percents = Vec::from_iter(fleet.servers.iter().map(|server| server.percent));
    assert!(
        fleet.spread() <= 30.0 && percents.iter().all(|percent| *percent >= 97),
        "{percents:?}"
    );
}

#[test]
fn weights_and_a_slow_start_are_passed_on_beside_the_heaviest_peer() {
    let member = |weight, ramp| Member {
        id: 0,
        count: crate::Count { ramp, ..count(0, weight) },
        cap: 9,
        work: None,
    };
    let percent = |own| Steering::default().review(own, &[(member(4, 100), 1.0)]);
    assert_eq!(
        [member(4, 100), member(1, 100), member(4, 10), member(1, 1), member(8, 100)].map(percent),
        [100, 25, 10, 1, 100]
    );
}
