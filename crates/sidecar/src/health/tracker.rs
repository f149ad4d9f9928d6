//! Deciding from a series of checks whether a program is up. It does no I/O, and the time is passed in.
//!
//! Besides thresholds for failures and passes in a row, it has flap damping. A program that goes down again within a
//! minute of its return must pass its checks for 2 s before it is up. Each further time doubles that, up to a minute.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use zklb_net::Backoff;

/// How long a flapping program must pass its checks before it is up again.
const HOLD_DOWN: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
/// Once a program has been up for this long, its earlier failures are forgotten.
const STABLE_AFTER: Duration = Duration::from_secs(60);

pub(super) struct HealthTracker {
    failures: NonZeroU32,
    passes: NonZeroU32,
    /// Whether the program is up, and since when. `None` before the first check.
    verdict: Option<(bool, Instant)>,
    /// How many checks in a row contradict the verdict, and when the first of them ended.
    streak: Option<(u32, Instant)>,
    /// How often the program has gone down since it was last stable, not counting the first time. `None` until it has
    /// first gone down.
    pub(super) flaps: Option<u32>,
}

impl HealthTracker {
    pub(super) fn new(failures: NonZeroU32, passes: NonZeroU32) -> Self {
        Self { failures, passes, verdict: None, streak: None, flaps: None }
    }

    /// Goes on with a program that a predecessor has found down.
    pub(super) fn resume_outage(&mut self, now: Instant) {
        self.verdict = Some((false, now));
    }

    /// Forgets that the program has been flapping, because its server is drained, and so may be restarted on purpose.
    pub(super) fn forgive(&mut self) {
        self.flaps = self.flaps.filter(|_| !self.is_up()).map(|_| 0);
    }

    pub(super) fn is_up(&self) -> bool {
        self.verdict.is_some_and(|(is_up, _)| is_up)
    }

    /// Records the outcome of a check. Returns whether that has changed the verdict, or has given the first one.
    pub(super) fn record(&mut self, passed: bool, now: Instant) -> bool {
        if let Some((is_up, since)) = self.verdict {
            if passed == is_up {
                self.streak = None;
                return false;
            }
            let hold_down = self.hold_down();
            let (checks, first) = self.streak.get_or_insert((0, now));
            *checks = checks.saturating_add(1);
            let is_enough = match hold_down {
                _ if is_up => *checks >= self.failures.get(),
                None => true,
                Some(time) => *checks >= self.passes.get() && now >= *first + time,
            };
            if !is_enough {
                return false;
            }
            if is_up {
                let recent = self.flaps.filter(|_| now < since + STABLE_AFTER);
                self.flaps = Some(recent.map_or(0, |flaps| flaps.saturating_add(1)));
            }
        }
        self.verdict = Some((passed, now));
        self.streak = None;
        true
    }

    /// How long the program must pass its checks to come back. `None` until it has first gone down.
    fn hold_down(&self) -> Option<Duration> {
        Some(self.flaps?.checked_sub(1).map_or(Duration::ZERO, |earlier| HOLD_DOWN.nth(earlier)))
    }

    /// What a program that is down must do to come back, as the end of a sentence for the log.
    pub(super) fn recovery_condition(&self) -> String {
        match (self.hold_down(), self.passes.get()) {
            (None, _) | (Some(Duration::ZERO), 1) => "passes a check".into(),
            (Some(Duration::ZERO), passes) => format!("passes {passes} checks in a row"),
            (Some(time), _) => {
                format!("has passed its checks for {time:?}, since it keeps failing")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a program is up (`#`) after each check, which it passes (`#`) or fails, one every `gap` ms.
    fn listed(passes: u32, gap: u64, checks: &str) -> String {
        let failures = NonZeroU32::new(2).unwrap();
        let mut tracker = HealthTracker::new(failures, NonZeroU32::new(passes).unwrap());
        let began = Instant::now();
        let record = |(check, index)| {
            tracker.record(check == '#', began + Duration::from_millis(gap * index));
            if tracker.is_up() { '#' } else { '.' }
        };
        checks.chars().zip(0..).map(record).collect()
    }

    #[test]
    fn only_failures_in_a_row_bring_a_program_down_and_one_pass_brings_it_back() {
        assert_eq!(listed(1, 1000, "..#.#...#"), "..####..#");
    }

    #[test]
    fn the_first_pass_lists_it_however_many_it_takes_to_come_back() {
        assert_eq!(listed(3, 1000, "..#..##.###"), "..##......#");
    }

    #[test]
    fn one_that_is_well_for_a_second_in_four_returns_once_however_often_it_is_checked() {
        for checks in [1, 10] {
            let flapping = ("#".repeat(checks) + &".".repeat(3 * checks)).repeat(5);
            assert_eq!(listed(1, 1000 / checks as u64, &flapping).matches(".#").count(), 1);
        }
    }

    #[test]
    fn each_relapse_doubles_the_wait_until_it_has_been_up_for_a_minute() {
        assert_eq!(listed(1, 1000, "#..#..###..#####"), "##.##...##.....#");
        let forgiven = listed(1, 1000, &format!("#..#..{}..#", "#".repeat(63)));
        assert!(forgiven.ends_with("##.#"), "{forgiven}");
    }
}
