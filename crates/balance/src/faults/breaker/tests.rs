use BreakerState::{Closed, HalfOpen, Open};

use super::*;

/// A breaker with the default rules, on a made-up clock.
struct Bench(Breaker, Instant);

impl Bench {
    fn new(mode: BreakerMode) -> Self {
        let now = Instant::now();
        Self(Breaker::new(mode, now), now)
    }

    fn wait(&mut self, millis: u64) -> BreakerState {
        self.1 += Duration::from_millis(millis);
        self.0.tick(&BreakerRules::default(), self.1);
        self.0.state()
    }

    fn call(&mut self, calls: u32, failures: u32) -> BreakerState {
        self.call_sent_at(self.1, calls, failures)
    }

    fn call_sent_at(&mut self, sent_at: Instant, calls: u32, failures: u32) -> BreakerState {
        let outcomes = Outcomes { calls, failures, sent_at, round_trip: None };
        self.0.called(outcomes, &BreakerRules::default(), self.1);
        self.0.state()
    }

    fn dial(&mut self, answered: bool) -> BreakerState {
        match answered {
            true => self.0.dial_answered(false, self.1),
            false => self.0.dial_failed(&BreakerRules::default(), self.1),
        }
        self.0.state()
    }
}

#[test]
fn it_opens_at_half_of_twenty_calls_in_ten_seconds() {
    let mut few = Bench::new(BreakerMode::Auto);
    assert_eq!([few.call(19, 19), few.wait(10_000), few.call(19, 19)], [Closed; 3]);
    assert_eq!([few.wait(9_000), few.call(1, 0)], [Closed, Open]);

    let mut many = Bench::new(BreakerMode::Auto);
    assert_eq!([many.call(99, 49), many.call(1, 1)], [Closed, Open]);
}

#[test]
fn after_five_seconds_one_session_and_one_call_decide() {
    let mut bench = Bench::new(BreakerMode::Auto);
    let long_ago = bench.1;
    assert_eq!([bench.call(20, 20), bench.wait(4_999)], [Open; 2]);
    assert_eq!((bench.0.admits_session(), bench.0.permit()), (false, Permit::Denied));

    for (failures, verdict) in [(1, Open), (0, Closed)] {
        assert_eq!([bench.wait(5_000), bench.dial(true)], [HalfOpen; 2]);
        assert!(bench.0.admits_session());
        bench.0.admit_session();
        assert!(!bench.0.admits_session());
        assert_eq!([bench.0.permit(), bench.0.permit()], [Permit::One, Permit::Later]);
        assert_eq!(bench.call_sent_at(long_ago, 1, 1 - failures), HalfOpen);
        assert_eq!(bench.call(1, failures), verdict);
    }
    assert_eq!(bench.call(1, 1), Closed);
}

#[test]
fn a_trial_that_never_ends_is_followed_by_another() {
    let mut bench = Bench::new(BreakerMode::Auto);
    bench.call(20, 20);
    for _ in 0..2 {
        bench.wait(5_000);
        assert_eq!((bench.0.admits_session(), bench.0.permit()), (true, Permit::One));
        bench.0.admit_session();
    }
}

#[test]
fn three_failed_dials_in_a_row_open_it_and_a_dial_is_their_trial() {
    let mut bench = Bench::new(BreakerMode::Auto);
    assert_eq!([false, false, true, false, false].map(|up| bench.dial(up)), [Closed; 5]);
    assert_eq!([bench.dial(false), bench.dial(true)], [Open; 2]);
    assert_eq!([bench.wait(5_000), bench.dial(false)], [HalfOpen, Open]);
    assert_eq!([bench.wait(5_000), bench.dial(true)], [HalfOpen, Closed]);
}

#[test]
fn a_forced_breaker_heeds_neither_calls_nor_time() {
    for (mode, state) in [(BreakerMode::Open, Open), (BreakerMode::Closed, Closed)] {
        let mut bench = Bench::new(mode);
        assert_eq!([bench.call(99, 99), bench.wait(60_000), bench.call(1, 0)], [state; 3]);
        assert_eq!([false, false, false, true].map(|up| bench.dial(up)), [state; 4]);
    }
}
