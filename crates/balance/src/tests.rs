use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use fastrand::Rng;
use proptest::collection::vec;
use proptest::prelude::{ProptestConfig, Strategy, any, prop_assert, prop_assert_eq, proptest};
use proptest::test_runner::RngSeed;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

pub(crate) fn count(connections: u32, weight: u32) -> Count {
    Count { connections, weight: NonZeroU32::new(weight).unwrap(), ramp: 100, revision: 1 }
}

pub(crate) fn listings(counts: &[Count]) -> Vec<Listing<usize>> {
    let listing = |(server, count): (_, &Count)| Listing {
        incarnation: 1,
        count: Some(*count),
        ..Listing::new(server)
    };
    counts.iter().enumerate().map(listing).collect()
}

pub(crate) fn roster(counts: &[Count], now: Instant) -> Roster<usize> {
    let mut roster = Roster::default();
    roster.list(listings(counts), now);
    roster
}

pub(crate) fn ruled(counts: &[Count], rules: Rules) -> Roster<usize> {
    let mut roster = roster(counts, Instant::now());
    roster.set_rules(rules);
    roster
}

/// Every server that `pick` asks when none takes the session, in order.
pub(crate) fn walk<K: Ord + Clone>(
    mut pick: Pick<K>,
    roster: &mut Roster<K>,
    rng: &mut Rng,
) -> Vec<K> {
    let servers = |round| match round {
        Round::Checked { server, .. } => vec![server],
        Round::Seats(servers) => servers,
    };
    std::iter::from_fn(|| pick.next_round(roster, rng)).flat_map(servers).collect()
}

pub(crate) fn asked_for<K: Ord + Clone>(key: &str, roster: &mut Roster<K>) -> Vec<K> {
    walk(Pick::new(key.as_bytes().into()), roster, &mut Rng::with_seed(1))
}

fn asked(roster: &mut Roster<usize>, rng: &mut Rng) -> Vec<usize> {
    walk(Pick::default(), roster, rng)
}

/// Places one session on servers whose true counts are `truth`.
fn place(roster: &mut Roster<usize>, truth: &mut [Count], rng: &mut Rng) {
    let mut pick = Pick::default();
    let now = Instant::now();
    let server = loop {
        match pick.next_round(roster, rng).unwrap() {
            Round::Checked { server, ceiling } if truth[server].load() <= ceiling => break server,
            Round::Checked { server, .. } => {
                roster.heard(&server, truth[server], now);
                pick.above_ceiling(&server);
            }
            Round::Seats(servers) => {
                let lowest = |a: &usize, b: &usize| truth[*a].load().total_cmp(&truth[*b].load());
                break servers.into_iter().min_by(lowest).unwrap();
            }
        }
    };
    truth[server].connections += 1;
    truth[server].revision += 1;
    roster.dialing(&server);
    roster.landed(&server, now);
    roster.heard(&server, truth[server], now);
}

pub(crate) fn spread(counts: &[Count]) -> u32 {
    let connections = || counts.iter().map(|count| count.connections);
    connections().max().unwrap() - connections().min().unwrap()
}

pub(crate) fn counts() -> impl Strategy<Value = Vec<Count>> {
    vec((0..1000u32, 1..10u32).prop_map(|(connections, weight)| count(connections, weight)), 1..20)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_true_view_proposes_the_least_loaded_and_is_admitted(counts in counts(), seed: u64) {
        let mut roster = roster(&counts, Instant::now());
        let round = Pick::default().next_round(&mut roster, &mut Rng::with_seed(seed));
        let Some(Round::Checked { server, ceiling }) = round else { panic!("{round:?}") };
        prop_assert!(counts.iter().all(|other| counts[server].load() <= other.load()));
        prop_assert!(counts[server].load() <= ceiling);
        prop_assert_eq!(ceiling.is_infinite(), counts.len() == 1);
    }

    #[test]
    fn each_server_is_asked_once_and_the_avoided_last(
        avoided in vec(any::<bool>(), 1..20),
        seed: u64,
    ) {
        let now = Instant::now();
        let mut roster = roster(&vec![count(0, 1); avoided.len()], now);
        (0..avoided.len()).filter(|i| avoided[*i]).for_each(|i| roster.avoid(&i, now));
        let mut order = asked(&mut roster, &mut Rng::with_seed(seed));
        prop_assert!(order.is_sorted_by_key(|server| avoided[*server]));
        order.sort_unstable();
        prop_assert_eq!(order, Vec::from_iter(0..avoided.len()));
    }

    #[test]
    fn a_lone_client_stays_level_however_late_the_directory_is(
        servers in 1..10usize,
        lag in 0..50usize,
        seed: u64,
    ) {
        let mut rng = Rng::with_seed(seed);
        let now = Instant::now();
        let mut truth = vec![count(30, 1); servers];
        let mut roster = roster(&truth, now);
        let mut history = Vec::new();
        for step in 0..100usize {
            history.push(truth.clone());
            roster.list(listings(&history[step.saturating_sub(lag)]), now);
            place(&mut roster, &mut truth, &mut rng);
            prop_assert!(spread(&truth) <= 1);
        }
    }
}

#[test]
fn clients_that_share_one_stale_view_do_not_herd() {
    for seed in 0..5 {
        let mut rng = Rng::with_seed(seed);
        let published: Vec<_> = (0..8).map(|connections| count(connections, 1)).collect();
        let mut truth = published.clone();
        for _ in 0..2000 {
            place(&mut roster(&published, Instant::now()), &mut truth, &mut rng);
        }
        assert!(spread(&truth) <= 4, "seed {seed}: {truth:?}");
    }
}

#[test]
fn sessions_follow_the_weights() {
    let mut truth = [count(0, 1), count(0, 2), count(0, 5)];
    let mut roster = roster(&truth, Instant::now());
    let mut rng = Rng::with_seed(1);
    (0..800).for_each(|_| place(&mut roster, &mut truth, &mut rng));
    assert_eq!(truth.map(|count| count.connections), [100, 200, 500]);
}

#[test]
fn a_handshake_that_is_already_published_is_not_counted_twice() {
    let now = Instant::now();
    let mut roster = roster(&[count(5, 1)], now);
    roster.dialing(&0);
    roster.list(listings(&[Count { revision: 2, ..count(6, 1) }]), now);
    assert_eq!(roster.others(&0), 5);
}

#[test]
fn a_server_that_seems_full_is_still_asked_but_a_draining_one_is_not() {
    let mut listed = listings(&[count(0, 1), count(1, 1), count(9, 1)]);
    listed[0].draining = true;
    listed[1].cap = Some(1);
    let mut roster = Roster::default();
    roster.list(listed, Instant::now());
    assert_eq!(asked(&mut roster, &mut Rng::with_seed(1)), [2, 1]);
}

#[test]
fn an_unlisted_server_is_a_last_resort_until_it_fails_or_time_passes() {
    let now = Instant::now();
    let mut rng = Rng::with_seed(1);
    let counts = [count(9, 1), count(0, 1), count(0, 1)];
    let mut roster = roster(&counts, now);
    roster.list(listings(&counts[..1]), now);
    roster.failed(&1, now);
    assert_eq!(asked(&mut roster, &mut rng), [0, 2]);
    roster.tick(now + 600 * SECOND, |_| false);
    assert_eq!(asked(&mut roster, &mut rng), [0]);
}

#[test]
fn an_unlisted_plain_server_has_five_seconds_and_more_only_while_it_is_known_to_run() {
    let now = Instant::now();
    let mut rng = Rng::with_seed(1);
    let mut roster = Roster::default();
    roster.list([0, 1].map(|server| Listing { plain: true, ..Listing::new(server) }), now);
    for server in [0, 1] {
        roster.dialing(&server);
        roster.landed(&server, now);
    }
    roster.list([], now);
    roster.tick(now + 4 * SECOND, |_| false);
    assert_eq!(asked(&mut roster, &mut rng).len(), 2);
    roster.tick(now + 5 * SECOND, |server| *server == 1);
    assert_eq!(asked(&mut roster, &mut rng), [1]);
    roster.tick(now + 600 * SECOND, |_| true);
    assert_eq!(asked(&mut roster, &mut rng), [1]);
    roster.tick(now + 601 * SECOND, |_| false);
    assert_eq!(asked(&mut roster, &mut rng), []);
}

#[test]
fn an_avoided_server_comes_back_by_answering_or_registering_anew_not_by_waiting() {
    let now = Instant::now();
    let mut rng = Rng::with_seed(1);
    let counts = [count(0, 1), count(9, 1)];
    let mut roster = roster(&counts, now);
    roster.avoid(&0, now);
    roster.list(listings(&counts), now + SECOND);
    assert_eq!(asked(&mut roster, &mut rng), [1, 0]);
    assert_eq!([roster.next_probe(now + SECOND), roster.next_probe(now + SECOND)], [Some(0), None]);

    roster.heard(&0, counts[0], now);
    assert_eq!(asked(&mut roster, &mut rng), [0, 1]);

    roster.avoid(&0, now);
    let mut restarted = listings(&counts);
    restarted[0].incarnation = 2;
    roster.list(restarted, now);
    assert_eq!(asked(&mut roster, &mut rng), [0, 1]);
}

#[test]
fn when_one_avoided_server_answers_the_others_are_probed_at_once() {
    let now = Instant::now();
    let mut roster = roster(&[count(0, 1); 3], now);
    (0..3).for_each(|server| roster.avoid(&server, now));
    roster.heard(&1, count(0, 1), now);
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| roster.next_probe(now))), [0, 2]);
}

#[test]
fn only_the_proposed_server_is_asked_again_and_only_once() {
    let mut pick = Pick::default();
    pick.next_round(
        &mut roster(&[count(0, 1), count(5, 1)], Instant::now()),
        &mut Rng::with_seed(1),
    );
    assert_eq!([1, 0, 0].map(|server| pick.above_ceiling(&server)), [false, true, false]);
}

#[test]
fn after_an_outage_of_all_most_of_a_wave_waits_until_the_rest_have_answered() {
    let start = Instant::now();
    let now = start + SECOND;
    let mut roster = roster(&[count(0, 1); 3], start);
    let waiting = |roster: &mut Roster<_>| {
        (0..308).filter(|_| roster.should_wait_for_returns(&mut Ticket::default(), now)).count()
    };
    (0..3).for_each(|server| roster.avoid(&server, start));
    roster.tick(start, |_| false);
    roster.reached(&0, now);
    assert_eq!(waiting(&mut roster), 200);
    (1..3).for_each(|server| roster.reached(&server, now));
    assert_eq!(waiting(&mut roster), 0);
}

#[test]
fn a_server_that_publishes_no_count_is_taken_to_be_as_loaded_as_its_peers() {
    let listing =
        |server, count| Listing { count: Some(count), plain: true, ..Listing::new(server) };
    let counted = |connections| Count { connections, revision: 1, ..Count::default() };
    let mut roster = Roster::default();
    let unknown = Count { revision: 0, ..Count::default() };
    let listings = [listing(0, counted(90)), listing(1, counted(110)), listing(2, unknown)];
    roster.list(listings, Instant::now());
    assert_eq!(roster.others(&2), 100);
}
