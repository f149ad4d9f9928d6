use std::time::{Duration, Instant};

use fastrand::Rng;

use super::*;
use crate::tests::{asked_for, count, listings, ruled, walk};
use crate::{BreakerMode, Count, Outcomes, Permit, Round, Rules};

const PAUSE: Duration = Duration::from_secs(5);

fn call(roster: &mut Roster<usize>, server: usize, failures: u32, now: Instant) {
    roster.called(&server, Outcomes { calls: 20, failures, sent_at: now, round_trip: None }, now);
}

/// The decision, and where its pick would go.
fn decide(session: &mut Affinity<usize>, roster: &mut Roster<usize>, server: usize) -> String {
    match session.decide(roster, &server) {
        MoveDecision::Return(pick) => {
            format!("Return {:?}", walk(pick, roster, &mut Rng::with_seed(1)))
        }
        MoveDecision::Evacuate(pick) => {
            format!("Evacuate {:?}", walk(pick, roster, &mut Rng::with_seed(1)))
        }
        other => format!("{other:?}"),
    }
}

fn session(key: &str) -> Affinity<usize> {
    Affinity::new(key.as_bytes().into())
}

/// Servers 0 and 1 are in the client's zone and have a cap of 50, and server 2 is not.
fn zoned(connections: [u32; 3]) -> Roster<usize> {
    let mut listed = listings(&connections.map(|connections| count(connections, 1)));
    for listing in &mut listed[..2] {
        listing.zone = Some("a".into());
        listing.cap = Some(50);
    }
    let mut roster = Roster::new(Some("a".into()));
    roster.list(listed, Instant::now());
    roster
}

#[test]
fn sessions_evacuate_and_one_goes_back_as_the_trial_and_then_the_rest() {
    let mut roster = ruled(&[count(0, 1), count(9, 1)], Rules::default());
    let now = Instant::now();
    let mut sessions = [session(""), session("")];
    call(&mut roster, 0, 20, now);
    assert_eq!(roster.take_changes(), Some(vec![(0, BreakerState::Open)]));
    assert_eq!((roster.permit(&0), asked_for("", &mut roster)), (Permit::Denied, vec![1]));
    for session in &mut sessions {
        assert_eq!([0, 1].map(|at| decide(session, &mut roster, at)), ["Evacuate [1]", "Wait"]);
    }

    roster.tick(now + PAUSE, |_| false);
    assert_eq!(sessions.each_mut().map(|it| decide(it, &mut roster, 1)), ["Return [0]", "Wait"]);
    call(&mut roster, 0, 0, now + PAUSE);
    assert_eq!(roster.take_changes(), Some(vec![(0, BreakerState::Closed)]));
    assert_eq!(decide(&mut sessions[0], &mut roster, 0), "Stay");
    assert_eq!(
        [1, 0, 1].map(|at| decide(&mut sessions[1], &mut roster, at)),
        ["Return [0]", "Stay", "Stay"]
    );
}

#[test]
fn a_displaced_session_does_not_go_back_to_make_least_connections_worse() {
    for (policy, decision) in [(Policy::LeastConnections, "Stay"), (Policy::Random, "Return [0]")] {
        let mut roster = ruled(&[count(9, 1); 2], Rules { policy, ..Rules::default() });
        let mut session = session("");
        let now = Instant::now();
        roster.set_modes(|server| [BreakerMode::Open, BreakerMode::Auto][*server], now);
        assert_eq!(decide(&mut session, &mut roster, 0), "Evacuate [1]");
        roster.set_modes(|_| BreakerMode::Auto, now);
        (0..RETURN_TRIES).for_each(|_| assert_ne!(decide(&mut session, &mut roster, 1), "Stay"));
        assert_eq!(decide(&mut session, &mut roster, 1), decision);
    }
}

#[test]
fn breakers_never_shut_out_the_last_server_that_is_up() {
    let mut roster = ruled(&[count(0, 1); 3], Rules::default());
    let now = Instant::now();
    (0..2).for_each(|server| call(&mut roster, server, 20, now));
    roster.full(&2);
    assert_eq!(decide(&mut session(""), &mut roster, 0), "Blocked");

    roster.avoid(&2, now);
    assert_eq!((roster.permit(&0), asked_for("", &mut roster).len()), (Permit::All, 3));
    roster.set_modes(|_| BreakerMode::Open, now);
    assert_eq!((roster.permit(&0), asked_for("", &mut roster).len()), (Permit::All, 3));
    assert_eq!(decide(&mut session(""), &mut roster, 0), "Wait");
}

#[test]
fn when_the_first_of_all_recovers_the_rest_are_tried_at_once_and_nobody_leaves() {
    let mut roster = ruled(&[count(0, 1); 2], Rules::default());
    let now = Instant::now();
    call(&mut roster, 0, 20, now);
    call(&mut roster, 1, 20, now + PAUSE / 2);
    roster.tick(now + PAUSE, |_| false);
    call(&mut roster, 0, 0, now + PAUSE);
    assert_eq!(decide(&mut session(""), &mut roster, 1), "Wait");
    assert_eq!(roster.permit(&1), Permit::One);
}

#[test]
fn a_key_returns_to_its_server_but_leaves_none_that_is_merely_late_or_unlisted() {
    let counts = [count(0, 1); 3];
    let mut roster = ruled(&counts, Rules { policy: Policy::Hash, ..Rules::default() });
    let mut session = session("key");
    let now = Instant::now();
    let [first, second, third] = asked_for("key", &mut roster)[..] else { panic!() };
    assert_eq!(decide(&mut session, &mut roster, third), format!("Return [{first}]"));

    roster.avoid(&first, now);
    let decision = [first, second, third].map(|at| decide(&mut session, &mut roster, at));
    assert_eq!(decision, ["Stay", "Wait", &format!("Return [{second}]")]);

    roster.list(listings(&counts).into_iter().filter(|it| it.server != third), now);
    assert_eq!(decide(&mut session, &mut roster, third), "Stay");
}

#[test]
fn a_new_weight_is_a_change_wherever_it_is_learned_and_a_new_count_is_not() {
    let mut roster = ruled(&[count(0, 1)], Rules::default());
    let now = Instant::now();
    roster.take_changes();
    for (revision, weight, is_change) in [(2, 1, false), (3, 2, true)] {
        roster.heard(&0, Count { revision, ..count(5, weight) }, now);
        assert_eq!(roster.take_changes().is_some(), is_change);
    }
    for (revision, weight, is_change) in [(4, 2, false), (5, 3, true)] {
        roster.list(listings(&[Count { revision, ..count(9, weight) }]), now);
        assert_eq!(roster.take_changes().is_some(), is_change);
    }
}

#[test]
fn a_zone_is_preferred_until_it_is_full_or_failing_and_then_returned_to() {
    assert_eq!(asked_for("", &mut zoned([40, 30, 0])), [1, 0, 2]);
    let mut roster = zoned([50, 30, 0]);
    assert_eq!(decide(&mut session(""), &mut roster, 2), "Return [1]");

    call(&mut roster, 1, 20, Instant::now());
    assert_eq!(asked_for("", &mut roster), [2, 0]);
    assert_eq!([0, 2].map(|at| decide(&mut session(""), &mut roster, at)), ["Stay", "Wait"]);
}

#[test]
fn an_offer_moves_no_session_out_of_its_zone() {
    let offered = |connections| {
        let mut pick = Pick::default().leaving(0, Offer { level: 25.0, load: 39.5 });
        match pick.next_round(&mut zoned(connections), &mut Rng::with_seed(1))? {
            Round::Checked { server, .. } => Some(server),
            Round::Seats(_) => panic!(),
        }
    };
    assert_eq!([offered([40, 20, 0]), offered([40, 40, 0])], [Some(1), None]);
}
