//! How far over the level a server's work must be before it sheds. That depends on how noisy its figure is.
//!
//! A threshold that is low enough to follow drifting demand would be crossed by chance in a steady fleet. So there is
//! hysteresis: only an excess that chance cannot explain arms the server, and for a while it then sheds small ones too.

use std::time::{Duration, Instant};

/// An excess of this fraction of the level is never worth a move.
const TOLERATED: f64 = 0.03;
/// The further excess that arms a server, and the one that an armed server sheds, in standard deviations of its figure.
const ARMS_AT: f64 = 2.75;
const SHEDS_AT: f64 = 0.4;
/// An average of the excess with this time constant has less noise, and arms the server at a lower multiple.
const AVERAGED_OVER: Duration = Duration::from_secs(15);
const AVERAGE_ARMS_AT: f64 = 1.2;
/// A server is also armed once as soon as its noise is known to be this low. It then sheds any small excess early, and
/// not whenever chance takes that over the threshold.
const QUIET_UNDER: f64 = 0.035;
/// A server stays armed for twice as long as its clear excesses have kept coming, within these bounds.
const SHORTEST_ARMING: Duration = Duration::from_mins(2);
const LONGEST_ARMING: Duration = Duration::from_mins(15);
/// The time constant of the recent figure, from which follows how much of its noise shows between two readings.
const RECENT: Duration = Duration::from_secs(3);
/// The noise that is assumed at first, and the most that is ever allowed for, as fractions of the work.
const FIRST_NOISE: f64 = 0.05;
const HIGHEST_NOISE: f64 = 0.1;
/// The noise is averaged over about this many readings.
const READINGS: f64 = 60.0;
/// A step counts as this many standard deviations at most, since a larger one is a change and no noise.
const LARGEST_STEP: f64 = 3.0;
/// The estimate could not grow again from zero.
const LOWEST_NOISE: f64 = 0.002;

#[derive(Debug, Default)]
pub(super) struct Threshold {
    /// The last reading of the recent figure.
    last: Option<(Instant, f64)>,
    readings: f64,
    average_excess: f64,
    variance: Option<f64>,
    /// The first and the latest of the clear excesses that have kept coming.
    clear: Option<(Instant, Instant)>,
}

impl Threshold {
    /// Takes in the `recent` figure of a server that is over the level by the fraction `excess`, and returns whether it
    /// should shed.
    pub(super) fn is_crossed(&mut self, recent: f64, excess: f64, now: Instant) -> bool {
        let elapsed = now - self.last.map_or(now, |(at, _)| at);
        let kept = (-elapsed.div_duration_f64(AVERAGED_OVER)).exp();
        self.average_excess = excess + (self.average_excess - excess) * kept;
        self.learn_noise(recent, now);
        let deviations = |excess| (excess - TOLERATED) / self.noise();
        let is_over = deviations(excess) > SHEDS_AT;
        let is_first = self.clear.is_none() && self.noise() < QUIET_UNDER;
        if is_first
            || deviations(excess) > ARMS_AT
            || is_over && deviations(self.average_excess) > AVERAGE_ARMS_AT
        {
            let goes_on = self.clear.filter(|(_, latest)| now <= *latest + LONGEST_ARMING);
            self.clear = Some((goes_on.map_or(now, |(first, _)| first), now));
        }
        is_over
            && self.clear.is_some_and(|(first, latest)| {
                now < latest + (2 * (latest - first)).clamp(SHORTEST_ARMING, LONGEST_ARMING)
            })
    }

    fn noise(&self) -> f64 {
        self.variance.map_or(FIRST_NOISE, f64::sqrt).clamp(LOWEST_NOISE, HIGHEST_NOISE)
    }

    fn learn_noise(&mut self, recent: f64, now: Instant) {
        let Some((at, before)) = self.last.replace((now, recent)) else { return };
        let step = 2.0 * (recent - before) / (recent + before);
        let shown = -2.0 * (-(now - at).div_duration_f64(RECENT)).exp_m1();
        let sample = step * step / shown;
        if sample.is_finite() {
            let variance = self.noise().powi(2);
            let sample = sample.min(LARGEST_STEP.powi(2) * variance);
            self.readings += 1.0;
            self.variance =
                Some(variance + (sample - variance) / READINGS.min(self.readings + 1.0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether `excess` is shed after 1,000 level seconds, in which the figure has jumped up and down by `jitter`.
    fn sheds(jitter: f64, excesses: &[f64]) -> bool {
        let began = Instant::now();
        let mut threshold = Threshold::default();
        let readings = std::iter::repeat_n(&0.0, 1000).chain(excesses).zip(0..);
        readings.fold(false, |_, (excess, second)| {
            let recent = 1.0 + jitter * f64::from(second % 2);
            threshold.is_crossed(recent, *excess, began + Duration::from_secs(second as u64))
        })
    }

    #[test]
    fn a_noisy_figure_must_be_further_over_the_level() {
        assert!(sheds(0.01, &[0.08]) && !sheds(0.05, &[0.08]) && sheds(0.05, &[0.3]));
        assert!(!sheds(0.0, &[0.03]) && sheds(5.0, &[0.4]));
        assert!(!sheds(5.0, &[0.2; 5]) && sheds(5.0, &[0.2; 30]));
    }

    #[test]
    fn a_small_excess_is_shed_only_for_a_while_after_a_clear_one_and_for_longer_if_those_recur() {
        assert!(!sheds(0.01, &[0.04]) && sheds(0.01, &[0.2, 0.0, 0.04]));
        let once = [&[0.2][..], &[0.04; 150]].concat();
        assert!(!sheds(0.01, &once) && sheds(0.01, &once.repeat(2)));
    }
}
