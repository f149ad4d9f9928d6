//! From the outcomes of checks to whether a program is up. Pure: the time is passed in.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

/// A program that goes down again must stay well for this long, and each further time for twice as long.
const FIRST_HOLD_DOWN: Duration = Duration::from_secs(2);
/// The longest that a program must stay well. Once it has been up for as long, its earlier failures are forgotten.
const MAX_HOLD_DOWN: Duration = Duration::from_secs(60);

pub(super) struct Verdicts {
    failures: NonZeroU32,
    passes: NonZeroU32,
    /// Whether it is up, and since when.
    verdict: Option<(bool, Instant)>,
    /// The checks in a row that speak against the verdict, and when the first of them ended.
    dissent: Option<(u32, Instant)>,
    /// How long it must stay well to come back. `None` until it has first gone down.
    hold_down: Option<Duration>,
}

impl Verdicts {
    pub(super) fn new(failures: NonZeroU32, passes: NonZeroU32) -> Self {
        Self { failures, passes, verdict: None, dissent: None, hold_down: None }
    }

    pub(super) fn is_up(&self) -> bool {
        self.verdict.is_some_and(|(is_up, _)| is_up)
    }

    /// Takes in a check. Returns whether it has changed the verdict, or given the first.
    pub(super) fn judge(&mut self, passed: bool, now: Instant) -> bool {
        if let Some((is_up, since)) = self.verdict {
            if passed == is_up {
                self.dissent = None;
                return false;
            }
            let (checks, first) = self.dissent.get_or_insert((0, now));
            *checks = checks.saturating_add(1);
            let is_enough = match self.hold_down {
                _ if is_up => *checks >= self.failures.get(),
                None => true,
                Some(time) => *checks >= self.passes.get() && now >= *first + time,
            };
            if !is_enough {
                return false;
            }
            if is_up {
                let last = self.hold_down.filter(|_| now < since + MAX_HOLD_DOWN);
                let longer = |last: Duration| (last * 2).clamp(FIRST_HOLD_DOWN, MAX_HOLD_DOWN);
                self.hold_down = Some(last.map_or(Duration::ZERO, longer));
            }
        }
        self.verdict = Some((passed, now));
        self.dissent = None;
        true
    }

    /// What a program that is down must do to come back.
    pub(super) fn terms(&self) -> String {
        match (self.hold_down, self.passes.get()) {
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
        let [failures, passes] = [2, passes].map(|count| NonZeroU32::new(count).unwrap());
        let mut verdicts = Verdicts::new(failures, passes);
        let began = Instant::now();
        let judge = |(check, index)| {
            verdicts.judge(check == '#', began + Duration::from_millis(gap * index));
            if verdicts.is_up() { '#' } else { '.' }
        };
        checks.chars().zip(0..).map(judge).collect()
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
