//! Working out from its readiness probes how long a balancer takes to notice that a server has turned unready.

use std::time::Duration;

use tokio::time::Instant;

/// The failed probes after which Kubernetes and HAProxy take a server out by default.
const MISSES: u32 = 3;
/// The time that a balancer gets to act on its last probe.
const MARGIN: Duration = Duration::from_secs(2);
/// The least period that is assumed. The probes of several balancers interleave, and so seem more frequent than any
/// one's are.
const SHORTEST_PERIOD: Duration = Duration::from_secs(2);
/// A prober that has been silent for longer is gone.
const LONGEST_PERIOD: Duration = Duration::from_secs(35);

/// The recent probes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Probes {
    latest_at: Option<Instant>,
    /// The longest recent gap between two probes, and when it ended.
    longest_gap: Option<(Duration, Instant)>,
}

impl Probes {
    /// Goes on with the `period` that a predecessor has measured.
    pub(super) fn resume(period: Option<Duration>, now: Instant) -> Self {
        Self { latest_at: period.map(|_| now), longest_gap: period.map(|period| (period, now)) }
    }

    pub(crate) fn note(&mut self, now: Instant) {
        let gap = self.latest_at.replace(now).map(|at| now - at).filter(|it| *it <= LONGEST_PERIOD);
        let longest = self.longest_gap.filter(|(_, at)| now - *at <= LONGEST_PERIOD);
        self.longest_gap = longest.max(gap.map(|gap| (gap, now)));
    }

    /// The time between two probes of one balancer, if any is probing.
    pub(crate) fn period(&self, now: Instant) -> Option<Duration> {
        self.latest_at.filter(|at| now - *at <= LONGEST_PERIOD)?;
        Some(self.longest_gap.map_or(SHORTEST_PERIOD, |(gap, _)| gap.max(SHORTEST_PERIOD)))
    }

    /// How long the server must go on admitting after it has turned unready.
    pub(super) fn time_to_notice(&self, now: Instant) -> Duration {
        self.period(now).map_or(Duration::ZERO, |period| period * MISSES + MARGIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_balancer_gets_three_of_its_periods_and_nobody_waits_for_one_that_has_gone() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let delay = |probes: &[u64], now| {
            let mut history = Probes::default();
            probes.iter().for_each(|seconds| history.note(at(*seconds)));
            history.time_to_notice(at(now)).as_secs()
        };
        assert_eq!(delay(&[], 0), 0);
        assert_eq!(delay(&[0, 1, 2], 3), 8);
        assert_eq!(delay(&[0, 10, 11, 20], 25), 32);
        assert_eq!(delay(&[0, 10, 20], 60), 0);
        assert_eq!(delay(&[0, 30, 50, 52, 66, 68], 69), 44);
    }
}
