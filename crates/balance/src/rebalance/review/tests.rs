use proptest::prelude::{ProptestConfig, prop_assert, prop_assert_eq, proptest};
use proptest::test_runner::RngSeed;

use super::*;
use crate::tests::{count, counts, roster};
use crate::{Pick, Round};

/// Servers that review once a second from one reading, and a client that knows their true counts.
struct Fleet {
    counts: Vec<Count>,
    caps: Vec<u32>,
    /// A server that is listed, but that the client cannot reach.
    unreachable: Option<usize>,
    servers: Vec<(Rebalancer, Answers)>,
    offers: u32,
    now: Instant,
    rng: Rng,
}

impl Fleet {
    fn new(counts: Vec<Count>, seed: u64) -> Self {
        let (caps, servers) = counts.iter().map(|_| (u32::MAX, Default::default())).unzip();
        let now = Instant::now();
        let rng = Rng::with_seed(seed);
        Self { counts, caps, unreachable: None, servers, offers: 0, now, rng }
    }

    fn of(connections: &[u32]) -> Self {
        Self::new(connections.iter().map(|connections| count(*connections, 1)).collect(), 1)
    }

    fn connections(&self) -> Vec<u32> {
        self.counts.iter().map(|count| count.connections).collect()
    }

    fn imbalance(&self) -> f64 {
        self.counts.iter().map(|count| f64::from(count.connections) * count.load()).sum()
    }

    /// Returns the number of moves.
    fn run(&mut self, seconds: u32) -> u32 {
        (0..seconds).map(|_| self.second()).sum()
    }

    fn second(&mut self) -> u32 {
        self.now += Duration::from_secs(1);
        let member = |id: usize| Member {
            id: id as u64,
            count: self.counts[id],
            cap: self.caps[id],
            work: None,
        };
        let members = Vec::from_iter((0..self.counts.len()).map(member));
        for (from, own) in members.iter().enumerate() {
            let (rebalancer, answers) = &mut self.servers[from];
            let peers = members.iter().filter(|peer| peer.id != own.id).map(|peer| (*peer, 1.0));
            let answers = std::mem::take(answers);
            let plan = rebalancer.review(*own, peers, answers, 0.01, self.now, &mut self.rng);
            for connections in (0..=own.count.connections).rev() {
                let offer = plan.and_then(|plan| plan.offer(Count { connections, ..own.count }));
                let Some(offer) = offer else { break };
                self.try_move(from, offer);
            }
        }
        self.servers.iter().map(|(_, answers)| answers.moved).sum()
    }

    fn try_move(&mut self, from: usize, offer: crate::Offer) {
        self.offers += 1;
        let mut roster = roster(&self.counts, self.now);
        let mut pick = Pick::default().leaving(from, offer);
        while let Some(Round::Checked { server, .. }) = pick.next_round(&mut roster, &mut self.rng)
        {
            if self.unreachable != Some(server)
                && self.counts[server].connections < self.caps[server]
            {
                let before = self.imbalance();
                self.counts[from].connections -= 1;
                self.counts[server].connections += 1;
                assert!(offer.level.is_infinite() || self.imbalance() < before);
                return self.servers[from].1.moved += 1;
            }
        }
        self.servers[from].1.no_seat += 1;
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_move_lowers_the_imbalance_until_the_fleet_is_level_and_still(counts in counts(), seed: u64) {
        let mut fleet = Fleet::new(counts, seed);
        fleet.run(30);
        prop_assert_eq!(fleet.run(30), 0);
        let loads = || fleet.counts.iter().map(|count| count.load());
        let low = loads().fold(f64::MAX, f64::min);
        let high = loads().fold(0.0, f64::max);
        prop_assert!(high - low <= (high / 100.0).max(2.0), "{:?}", fleet.counts);
    }
}

#[test]
fn a_fourth_server_costs_exactly_its_share_in_moves() {
    let mut fleet = Fleet::of(&[100, 100, 100, 0]);
    assert_eq!([fleet.run(1), fleet.run(1), fleet.run(60)], [0, 75, 0]);
    assert_eq!(fleet.connections(), [75; 4]);
}

#[test]
fn sessions_on_their_way_between_two_peers_do_not_lower_the_share() {
    let mut rebalancer = Rebalancer::default();
    let mut rng = Rng::with_seed(1);
    let now = Instant::now();
    let member =
        |id, connections| Member { id, count: count(connections, 1), cap: u32::MAX, work: None };
    let mut review = |peers: [u32; 3]| {
        let peers = (1..).zip(peers).map(|(id, connections)| (member(id, connections), 1.0));
        rebalancer.review(member(0, 100), peers, Answers::default(), 0.01, now, &mut rng)
    };
    assert_eq!(review([100, 100, 0]), None);
    // Eight have left the first, and the last has yet to publish them.
    assert_eq!(review([92, 100, 0]).map(|plan| plan.target), Some(75));
}

#[test]
fn one_empty_server_fills_among_very_many_that_are_barely_over_their_share() {
    let mut fleet = Fleet::of(&[vec![10; 100], vec![0]].concat());
    let moves = fleet.run(10);
    assert!((8..=10).contains(&moves) && fleet.connections()[100] == moves, "{moves}");
}

#[test]
fn shares_follow_weights_ramps_and_caps() {
    let mut fleet = Fleet::new(vec![count(800, 1), count(0, 2), count(0, 5)], 1);
    let settle = |fleet: &mut Fleet| (fleet.run(10), fleet.connections()).1;
    assert_eq!(settle(&mut fleet), [100, 200, 500]);
    fleet.counts[2].ramp = 20;
    assert_eq!(settle(&mut fleet), [200, 400, 200]);
    fleet.caps[1] = 100;
    assert_eq!(settle(&mut fleet), [350, 100, 350]);
}

#[test]
fn a_gap_within_the_tolerance_or_of_a_single_reading_moves_nothing() {
    assert_eq!(Fleet::of(&[1005, 1000, 995]).run(10), 0);
    assert_eq!(Fleet::of(&[12, 11, 10]).run(10), 0);

    let mut fleet = Fleet::of(&[100; 3]);
    for dipping in (0..3).cycle().take(30) {
        fleet.counts[dipping].connections = 80;
        assert_eq!(fleet.run(1), 0);
        fleet.counts[dipping].connections = 100;
    }
}

#[test]
fn a_peer_that_takes_no_sessions_holds_no_other_back_and_is_tried_ever_more_rarely() {
    let mut fleet = Fleet { unreachable: Some(3), ..Fleet::of(&[150, 150, 0, 0]) };
    fleet.run(120);
    assert_eq!(fleet.connections(), [100, 100, 100, 0]);
    fleet.offers = 0;
    assert_eq!(fleet.run(120), 0);
    assert!(fleet.offers <= 2 * 75, "{} offers", fleet.offers);

    fleet.unreachable = None;
    fleet.run(65);
    assert_eq!(fleet.connections(), [75; 4]);
}

#[test]
fn offers_that_nobody_takes_back_off_until_a_peer_has_room() {
    let mut fleet = Fleet { caps: vec![9, 10], ..Fleet::of(&[10, 10]) };
    fleet.run(130);
    assert_eq!(fleet.offers, 7);
    fleet.caps[1] = 11;
    assert_eq!(fleet.run(1), 1);
}
