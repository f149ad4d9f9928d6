use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::tests::{count, roster, spread};
use crate::{Count, HandshakeTimes, Pick, Roster, Round, WavePosition};

/// Half a round trip, in the model's units of time.
const HOP: u64 = 1000;

struct Dial {
    server: usize,
    ceiling: f64,
    /// The count in the answer, and whether it admits.
    answer: (Count, bool),
}

/// One session's search, and the dials of its round.
struct Search {
    process: usize,
    pick: Pick<usize>,
    wave_position: Option<WavePosition>,
    dials: Vec<Dial>,
}

#[derive(Clone, Copy)]
enum Step {
    Pick,
    WriteHello,
    Admit,
    Hear,
}

struct Landing {
    counts: Vec<Count>,
    round_trips: f64,
    dials_each: f64,
}

/// Has `processes` place `each` sessions at once, on a network whose delays vary by a tenth.
fn land(start: &[Count], processes: usize, each: usize, pick: &Pick<usize>, seed: u64) -> Landing {
    let mut rng = Rng::with_seed(seed);
    let now = Instant::now();
    let mut truth = start.to_vec();
    let mut rosters: Vec<Roster<usize>> = (0..processes).map(|_| roster(start, now)).collect();
    let mut far = HandshakeTimes::default();
    far.learn_distance(Duration::from_millis(100));
    let mut events = BTreeMap::new();
    let mut dials = 0;
    let mut end = 0;
    for process in 0..processes {
        let began = rng.u64(..2 * HOP);
        for session in 0..each {
            let search =
                Search { process, pick: pick.clone(), wave_position: None, dials: Vec::new() };
            events.insert((began, process * each + session), (Step::Pick, began, search));
        }
    }
    while let Some(((time, id), (step, began, mut search))) = events.pop_first() {
        let roster = &mut rosters[search.process];
        let (next, hops) = match step {
            Step::Pick => {
                let dial = |server, ceiling| Dial { server, ceiling, answer: Default::default() };
                search.dials = match search.pick.next_round(roster, &mut rng).unwrap() {
                    Round::Checked { server, ceiling } => vec![dial(server, ceiling)],
                    Round::Seats(all) => {
                        all.into_iter().map(|it| dial(it, f64::INFINITY)).collect()
                    }
                };
                for dial in &search.dials {
                    roster.dialing(&dial.server);
                    roster.connecting(&dial.server, true);
                }
                search.wave_position = search.pick.wave_position();
                dials += search.dials.len();
                (Step::WriteHello, 2)
            }
            Step::WriteHello => {
                for Dial { server, ceiling, .. } in &mut search.dials {
                    roster.connecting(server, false);
                    let revise = |wave_position: WavePosition| {
                        wave_position.ceiling(*ceiling, server, roster, far)
                    };
                    *ceiling = search.wave_position.map_or(*ceiling, revise);
                }
                (Step::Admit, 1)
            }
            Step::Admit => {
                for Dial { server, ceiling, answer } in &mut search.dials {
                    let count = &mut truth[*server];
                    let admits = count.load() <= *ceiling;
                    count.connections += u32::from(admits);
                    count.revision += u64::from(admits);
                    *answer = (*count, admits);
                }
                (Step::Hear, 1)
            }
            Step::Hear => {
                search.dials.sort_by(|a, b| a.answer.0.seat().total_cmp(&b.answer.0.seat()));
                let is_placed = search.dials[0].answer.1;
                for (order, Dial { server, answer: (count, admits), .. }) in
                    search.dials.drain(..).enumerate()
                {
                    match (order, admits) {
                        (0, true) => roster.landed(&server, now),
                        (_, true) => {
                            truth[server].connections -= 1;
                            truth[server].revision += 1;
                            roster.gave_up(&server);
                        }
                        (_, false) => {
                            search.pick.above_ceiling(&server);
                            roster.gave_up(&server);
                        }
                    }
                    roster.heard(&server, count, now);
                }
                if is_placed {
                    end = end.max(time - began);
                    continue;
                }
                (Step::Pick, 0)
            }
        };
        let delay = hops * rng.u64(HOP * 9 / 10..HOP * 11 / 10);
        events.insert((time + delay, id), (next, began, search));
    }
    let dials_each = dials as f64 / (processes * each) as f64;
    Landing { counts: truth, round_trips: end as f64 / (2 * HOP) as f64, dials_each }
}

fn equals(connections: &[u32]) -> Vec<Count> {
    connections.iter().map(|connections| count(*connections, 1)).collect()
}

#[test]
fn one_process_lands_level_in_two_round_trips_whatever_the_order_of_arrival() {
    for seed in 0..10 {
        let landing = land(&equals(&[500, 480, 300]), 1, 502, &Pick::default(), seed);
        assert_eq!((spread(&landing.counts), landing.dials_each), (0, 1.0));
        assert!(landing.round_trips < 2.2);
    }
}

#[test]
fn a_wave_follows_the_weights() {
    let landing = land(&[count(0, 1), count(0, 3), count(0, 7)], 1, 1100, &Pick::default(), 1);
    let connections = Vec::from_iter(landing.counts.iter().map(|count| count.connections));
    assert_eq!((connections, landing.dials_each), (vec![100, 300, 700], 1.0));
}

#[test]
fn a_failover_does_not_fill_the_server_that_was_lost() {
    let landing = land(&equals(&[0, 500, 500]), 1, 500, &Pick::default().after_losing(0), 1);
    assert_eq!(Vec::from_iter(landing.counts.iter().map(|it| it.connections)), [0, 750, 750]);
}

#[test]
fn sixteen_waves_at_once_land_evenly_and_dial_little_more_than_once() {
    for seed in 0..10 {
        let landing = land(&equals(&[0; 8]), 16, 125, &Pick::default(), seed);
        assert!(spread(&landing.counts) <= 6, "{:?}", landing.counts);
        assert!(landing.dials_each < 1.2 && landing.round_trips < 4.4);
    }
}

#[test]
fn sixteen_waves_fill_a_server_that_is_behind_only_once() {
    for seed in 0..10 {
        let start = equals(&[0, 100, 100, 100, 100, 100, 100, 100]);
        let landing = land(&start, 16, 125, &Pick::default(), seed);
        assert!(spread(&landing.counts) <= 8, "{:?}", landing.counts);
        assert!(landing.round_trips < 8.8);
    }
}

#[test]
fn a_wave_reaches_every_server_outside_its_sample() {
    for seed in 0..10 {
        let mut roster = roster(&[count(0, 1); 160], Instant::now());
        let mut rng = Rng::with_seed(seed);
        roster.servers.set_sample(0..128);
        let mut proposed = [count(0, 1); 160];
        for _ in 0..800 {
            let round = Pick::default().next_round(&mut roster, &mut rng);
            let Some(Round::Checked { server, .. }) = round else { panic!("{round:?}") };
            roster.dialing(&server);
            proposed[server].connections += 1;
        }
        assert!(spread(&proposed) <= 2, "seed {seed}: {}", spread(&proposed));
    }
}
