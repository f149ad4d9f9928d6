use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::tests::{count, listings};
use crate::{Count, Listing, Pick, Roster, Round};

/// How often servers count and clients read, each at a phase of its own.
const PERIOD: Duration = Duration::from_millis(50);

/// Opens `arrivals` connections at `rate` a second, through `clients` in turn, and returns the counts.
/// A count takes up to a period to be published.
fn arrive(direct: &[Count], clients: usize, arrivals: u32, rate: u32, seed: u64) -> Vec<u32> {
    let mut rng = Rng::with_seed(seed);
    let start = Instant::now() + 2 * PERIOD;
    let mut truth = direct.to_vec();
    let mut published = Vec::from_iter(truth.iter().map(|count| (*count, start - PERIOD)));
    let mut pending = published.clone();
    let mut counts_at = Vec::from_iter(truth.iter().map(|_| start + PERIOD.mul_f64(rng.f64())));
    let delays = Vec::from_iter(truth.iter().map(|_| PERIOD.mul_f64(0.9 * rng.f64())));
    let mut rosters = Vec::from_iter((0..clients).map(|_| (Roster::default(), start)));

    for arrival in 0..arrivals {
        let now = start + Duration::from_secs(1) * arrival / rate;
        for (server, count) in truth.iter().enumerate() {
            if now >= pending[server].1 + delays[server] {
                published[server] = pending[server];
            }
            if now >= counts_at[server] {
                pending[server] = (*count, now);
                counts_at[server] = now + PERIOD;
            }
        }
        let (roster, reads_at) = &mut rosters[arrival as usize % clients];
        if now >= *reads_at {
            let listing = |(server, &(count, at)): (usize, &(Count, Instant))| Listing {
                count: Some(count),
                plain: true,
                age: now - at,
                ..Listing::new(server)
            };
            roster.list(published.iter().enumerate().map(listing), now);
            *reads_at = now + PERIOD;
        }
        let server = pick(roster, &mut rng);
        roster.landed(&server, now);
        truth[server].connections += 1;
        truth[server].revision += 1;
    }
    truth.iter().map(|count| count.connections).collect()
}

fn pick(roster: &mut Roster<usize>, rng: &mut Rng) -> usize {
    let round = Pick::default().next_round(roster, rng);
    let Some(Round::Checked { server, .. }) = round else { panic!("{round:?}") };
    roster.dialing(&server);
    server
}

fn spread(counts: &[u32]) -> u32 {
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}

#[test]
fn a_lone_client_fills_by_weight_exactly() {
    let empty = [count(0, 1), count(0, 2), count(0, 5)];
    for seed in 0..10 {
        assert_eq!(arrive(&empty, 1, 8, 10, seed), [1, 2, 5]);
        assert_eq!(arrive(&empty, 1, 400, 5000, seed), [50, 100, 250]);
    }
}

#[test]
fn a_client_that_knows_it_is_alone_is_exact_in_a_burst_beside_direct_connections() {
    let mut roster = Roster::default();
    let mut rng = Rng::with_seed(1);
    let mut counts = [20, 0];
    let plain = |listing| Listing { plain: true, ..listing };
    roster.list(
        listings(&counts.map(|direct| count(direct, 1))).into_iter().map(plain),
        Instant::now(),
    );
    roster.set_listener_count(Some(NonZeroU32::MIN));
    for _ in 0..40 {
        let server = pick(&mut roster, &mut rng);
        counts[server] += 1;
    }
    assert_eq!(counts, [30, 30]);
}

#[test]
fn four_clients_level_out_connections_that_none_of_them_made() {
    let direct = [200, 0, 0, 0, 0, 0, 0, 0].map(|connections| count(connections, 1));
    for (rate, seed) in [100, 1000, 5000].into_iter().flat_map(|rate| [(rate, 1), (rate, 2)]) {
        let counts = arrive(&direct, 4, 2000, rate, seed);
        assert!(spread(&counts) <= 10, "{counts:?} at {rate} a second");
    }
}

#[test]
fn a_storm_that_is_over_before_any_count_makes_no_herd() {
    for (clients, lowest) in [(4, 0), (4, 95), (400, 95)] {
        let direct = [100, 100, 100, lowest].map(|connections| count(connections, 1));
        let counts = arrive(&direct, clients, 400, 1_000_000, 1);
        // Taking the published minimum leaves a spread of 300 or more.
        assert!(spread(&counts) <= 30, "{counts:?} through {clients} clients");
    }
}

#[test]
fn clients_with_one_connection_each_prefer_an_empty_server() {
    let direct = [100, 100, 100, 0].map(|connections| count(connections, 1));
    let counts = arrive(&direct, 60, 60, 100, 1);
    assert!(counts[3] >= 50, "{counts:?}");
}
