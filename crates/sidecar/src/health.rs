//! When a program counts as up.

pub(crate) mod probe;

use std::convert::Infallible;
use std::fmt;
use std::num::NonZeroU32;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::sleep;
use zklb_log::{info, warn};
use zklb_registry::settings::{CHECK_FAILURES, CHECK_INTERVAL, CHECK_INTERVALS, CHECK_TIMEOUT};
use zklb_server::{Health, HealthReport};

use self::probe::{ProbeError, Prober};

/// A program's health check. By default it only connects, which a frozen program passes, because the
/// kernel accepts for it.
#[derive(Clone)]
#[must_use]
pub struct Check {
    pub(crate) send: Bytes,
    pub(crate) expect: Bytes,
    pub(crate) timeout: Duration,
    interval: Duration,
    failures: NonZeroU32,
}

impl Default for Check {
    fn default() -> Self {
        Self {
            send: Bytes::new(),
            expect: Bytes::new(),
            timeout: (CHECK_TIMEOUT.default)(),
            interval: (CHECK_INTERVAL.default)(),
            failures: (CHECK_FAILURES.default)(),
        }
    }
}

impl Check {
    /// Sends this, and then needs an answer.
    pub fn send(self, bytes: impl Into<Bytes>) -> Self {
        Self { send: bytes.into(), ..self }
    }

    /// Needs this somewhere in the first 16 KiB that the program sends.
    pub fn expect(self, bytes: impl Into<Bytes>) -> Self {
        Self { expect: bytes.into(), ..self }
    }

    /// How long one check may take. The default is 1 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The pause between checks, from 10 ms up. The default is 1 s.
    pub fn interval(self, interval: Duration) -> Self {
        Self { interval: interval.clamp(*CHECK_INTERVALS.start(), *CHECK_INTERVALS.end()), ..self }
    }

    /// How many checks in a row must fail for the program to be down. The default is 2. One pass
    /// brings it back.
    pub fn failures(self, failures: NonZeroU32) -> Self {
        Self { failures, ..self }
    }

    /// Checks the program for ever, and reports its health.
    pub(crate) async fn keep(&self, prober: &Prober, report: &HealthReport) -> Infallible {
        let (program, mut verdicts) = (&prober.program, Verdicts::default());
        loop {
            let outcome = prober.probe(self).await;
            if verdicts.judge(outcome.is_ok(), self.failures).is_some() {
                match &outcome {
                    Ok(()) => info!("{program} is up"),
                    Err(cause) => {
                        warn!("{program} is down, and withdrawn until it passes a check: {cause}")
                    }
                }
            }
            report.set(match outcome {
                _ if verdicts.up == Some(true) => Health::Up,
                Err(ProbeError::Silent(_)) => Health::Silent,
                _ => Health::Failing,
            });
            sleep(self.interval).await;
        }
    }
}

/// Leaves out what is sent, which may hold a password.
impl fmt::Debug for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Check").field("expect", &self.expect).finish_non_exhaustive()
    }
}

#[derive(Default)]
struct Verdicts {
    up: Option<bool>,
    failures: u32,
}

impl Verdicts {
    /// Whether the program is up, if that is news.
    fn judge(&mut self, passed: bool, limit: NonZeroU32) -> Option<bool> {
        self.failures = if passed { 0 } else { self.failures.saturating_add(1) };
        let up = passed || self.up == Some(true) && self.failures < limit.get();
        (self.up.replace(up) != Some(up)).then_some(up)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_in_a_row_bring_a_program_down_and_one_pass_brings_it_back() {
        let (mut verdicts, limit) = (Verdicts::default(), Check::default().failures);
        let news = [false, false, true, false, true, false, false, false, true]
            .map(|passed| verdicts.judge(passed, limit));
        assert_eq!(
            news,
            [Some(false), None, Some(true), None, None, None, Some(false), None, Some(true)]
        );
    }
}
