use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use super::*;
use crate::tests::{asked_for, count, roster, ruled};
use crate::{Count, Listing, Outcomes, Pick, Roster, Round, Rules};

const PICKS: u32 = 80_000;

fn weighted(policy: Policy) -> Roster<usize> {
    ruled(&[count(0, 1), count(0, 2), count(0, 5)], Rules { policy, ..Rules::default() })
}

fn first_for(key: u32, roster: &mut Roster<usize>, rng: &mut Rng) -> usize {
    match Pick::new(key.to_string().into_bytes().into()).next_round(roster, rng) {
        Some(Round::Checked { server, .. }) => server,
        other => panic!("{other:?}"),
    }
}

/// Opens a session for each key, and returns how many each server has.
fn open<const N: usize>(roster: &mut Roster<usize>, keys: impl Iterator<Item = u32>) -> [u32; N] {
    let mut rng = Rng::with_seed(1);
    let mut counts = [0; N];
    for key in keys {
        let server = first_for(key, roster, &mut rng);
        roster.dialing(&server);
        counts[server] += 1;
    }
    counts
}

/// Within four standard deviations, at most, of independent draws.
#[track_caller]
fn assert_near<const N: usize>(counts: [u32; N], expected: [u32; N]) {
    let is_near =
        |(n, mean): (u32, u32)| f64::from(n.abs_diff(mean)) < 4.0 * f64::from(mean).sqrt();
    assert!(counts.into_iter().zip(expected).all(is_near), "{counts:?}, not {expected:?}");
}

fn measure(roster: &mut Roster<usize>, server: usize, millis: u64) {
    let now = Instant::now();
    let round_trip = Some(Duration::from_millis(millis));
    roster.called(&server, Outcomes { calls: 1, failures: 0, sent_at: now, round_trip }, now);
}

#[test]
fn every_policy_gives_weights_their_shares() {
    let shares = [10_000, 20_000, 50_000];
    for policy in [Policy::LeastConnections, Policy::RoundRobin] {
        assert_eq!(open(&mut weighted(policy), 0..PICKS), shares);
    }
    for policy in [Policy::Random, Policy::ResponseTime, Policy::Hash] {
        assert_near(open(&mut weighted(policy), 0..PICKS), shares);
    }
}

#[test]
fn round_robin_is_exact_in_every_round_and_lets_no_absent_server_catch_up() {
    let mut roster = weighted(Policy::RoundRobin);
    let now = Instant::now();
    (0..100).for_each(|_| assert_eq!(open(&mut roster, 0..8), [1, 2, 5]));
    roster.avoid(&2, now);
    assert_eq!(open(&mut roster, 0..300), [100, 200, 0]);
    roster.heard(&2, count(0, 5), now);
    assert_eq!(open(&mut roster, 0..8), [1, 2, 5]);
}

#[test]
fn response_time_divides_weights_by_round_trips_and_takes_no_handshake_for_a_call() {
    let mut roster = weighted(Policy::ResponseTime);
    roster.shook_hands(&2, Duration::from_millis(5), Instant::now());
    assert_near(open(&mut roster, 0..PICKS), [20_000, 40_000, 20_000]);

    measure(&mut roster, 0, 10);
    measure(&mut roster, 1, 40);
    assert_near(open(&mut roster, 0..70_000), [20_000, 10_000, 40_000]);
}

#[test]
fn a_tenth_server_takes_a_tenth_of_the_keys_and_no_other_key_moves() {
    let homes = |servers| {
        let rules = Rules { policy: Policy::Hash, ..Rules::default() };
        let mut roster = ruled(&vec![count(0, 1); servers], rules);
        let mut rng = Rng::with_seed(1);
        Vec::from_iter((0..100_000).map(|key| first_for(key, &mut roster, &mut rng)))
    };
    let moved = Vec::from_iter(homes(9).into_iter().zip(homes(10)).filter(|(old, new)| old != new));
    assert!(moved.iter().all(|(_, new)| *new == 9));
    assert_near([moved.len() as u32], [10_000]);
}

#[test]
fn the_bound_holds_at_every_step_under_skewed_keys() {
    // Half of the sessions have one key, a quarter another, and so on.
    let keys = || (1..=4000_u32).map(u32::trailing_zeros);
    let roster = |hash_bound| {
        ruled(&[count(0, 1); 8], Rules { policy: Policy::Hash, hash_bound, ..Rules::default() })
    };
    assert!(open::<8>(&mut roster(None), keys()).into_iter().max() >= Some(2000));

    for bound in [1.0, 1.25] {
        let mut roster = roster(Some(bound));
        let mut counts = [0; 8];
        for (sessions, key) in (1..).zip(keys()) {
            let server = first_for(key, &mut roster, &mut Rng::with_seed(1));
            roster.dialing(&server);
            counts[server] += 1;
            assert!(f64::from(counts[server]) <= (bound * f64::from(sessions) / 8.0).ceil());
        }
        assert_eq!(counts.into_iter().max(), Some((500.0 * bound) as u32));
    }
}

/// The orders were worked out from `docs/guides/policies.md`, with Python's binding of the reference xxHash.
#[test]
fn keys_have_the_servers_that_they_will_have_in_every_release() {
    let servers = [
        ("10.0.0.1:18080", 1),
        ("10.0.0.2:18080", 2),
        ("chat.example.org:7", 5),
        ("[fd00::5]:18080", 1),
    ];
    let listing = |(server, weight)| Listing {
        count: Some(Count { weight: NonZeroU32::new(weight).unwrap(), ramp: 10, ..count(0, 1) }),
        ..Listing::new(server)
    };
    let mut roster = Roster::default();
    roster.list(servers.map(listing), Instant::now());
    roster.set_rules(Rules { policy: Policy::Hash, ..Rules::default() });
    for (key, order) in [
        ("", [1, 2, 0, 3]),
        ("a", [3, 2, 1, 0]),
        ("room-7", [1, 2, 0, 3]),
        ("user:42", [1, 0, 2, 3]),
        ("Zoë", [2, 1, 0, 3]),
        (&"x".repeat(300), [1, 2, 0, 3]),
    ] {
        assert_eq!(asked_for(key, &mut roster), order.map(|index| servers[index].0), "{key}");
    }
}

#[test]
fn every_policy_falls_back_on_every_server_and_on_the_avoided_last() {
    use Policy::{Hash, LeastConnections, Random, ResponseTime, RoundRobin};
    let custom = Policy::custom(|_, _| Some(f64::INFINITY));
    for policy in [LeastConnections, RoundRobin, Random, ResponseTime, Hash, custom] {
        let mut roster = weighted(policy);
        roster.avoid(&2, Instant::now());
        let order = asked_for("key", &mut roster);
        assert!(order == [0, 1, 2] || order == [1, 0, 2], "{order:?}");
    }
}

#[test]
fn a_custom_policy_orders_by_its_scores_and_can_rule_a_server_out() {
    let mut roster = roster(&[count(3, 1), count(9, 1), count(7, 1), count(8, 1)], Instant::now());
    let policy = Policy::custom(|key, server| match server.address() {
        "3" => Some(f64::NAN),
        address => (address.as_bytes() != key).then(|| -server.load()),
    });
    roster.set_rules(Rules { policy, ..Rules::default() });
    assert_eq!(asked_for("", &mut roster), [1, 2, 0]);
    roster.avoid(&0, Instant::now());
    assert_eq!(asked_for("2", &mut roster), [1, 0]);
}
