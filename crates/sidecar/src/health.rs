//! When a program counts as up.

mod mismatch;
pub(crate) mod probe;
mod verdicts;

use std::convert::Infallible;
use std::num::NonZeroU32;
use std::time::Duration;
use std::{fmt, mem};

use bytes::Bytes;
use tokio::time::{Instant, sleep};
use zklb_log::{info, warn};
use zklb_net::KeepaliveTrigger;
use zklb_registry::settings::{
    CHECK_FAILURES, CHECK_INTERVAL, CHECK_INTERVALS, CHECK_PASSES, CHECK_TIMEOUT,
};
use zklb_server::extension::Health;

use self::probe::{ProbeError, Prober};
use self::verdicts::Verdicts;

/// A program's health check. By default it only asks the kernel whether the port is open. On Linux the program
/// does not see that, and a frozen one passes.
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct Check {
    pub(crate) send: Bytes,
    pub(crate) expect: Bytes,
    pub(crate) timeout: Duration,
    interval: Duration,
    failures: NonZeroU32,
    passes: NonZeroU32,
}

impl Default for Check {
    fn default() -> Self {
        Self {
            send: Bytes::new(),
            expect: Bytes::new(),
            timeout: (CHECK_TIMEOUT.default)(),
            interval: (CHECK_INTERVAL.default)(),
            failures: (CHECK_FAILURES.default)(),
            passes: (CHECK_PASSES.default)(),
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

    /// How many checks in a row must fail for the program to be down. The default is 2.
    pub fn failures(self, failures: NonZeroU32) -> Self {
        Self { failures, ..self }
    }

    /// How many checks in a row must pass to bring a program back that has been up before. The default is 1.
    /// One that keeps going down must also stay well for longer each time, from 2 s to a minute.
    pub fn passes(self, passes: NonZeroU32) -> Self {
        Self { passes, ..self }
    }

    /// Checks the program for ever. After each check it reports the health, and any doubt about open connections.
    pub(crate) async fn keep(
        &self,
        prober: &Prober,
        report: impl Fn(Health, KeepaliveTrigger),
    ) -> Infallible {
        let program = &prober.program;
        let mut verdicts = Verdicts::new(self.failures, self.passes);
        let mut is_unable = false;
        loop {
            match prober.probe(self).await {
                Err(error) if error.is_inconclusive() => {
                    if !mem::replace(&mut is_unable, true) {
                        warn!(
                            "this machine cannot check {program}, so its health stays as it was: {error}"
                        );
                    }
                }
                outcome => {
                    is_unable = false;
                    match (verdicts.judge(outcome.is_ok(), Instant::now().into()), &outcome) {
                        (false, _) => {}
                        (true, Ok(())) => info!("{program} is up"),
                        (true, Err(cause)) => {
                            warn!(
                                "{program} is down, and withdrawn until it {}: {cause}",
                                verdicts.terms()
                            );
                        }
                    }
                    match outcome {
                        _ if verdicts.is_up() => report(Health::Up, KeepaliveTrigger::None),
                        Err(ProbeError::Silent(_)) => {
                            report(Health::Silent, KeepaliveTrigger::None)
                        }
                        Err(ProbeError::Connect(error)) => {
                            report(Health::Failing, KeepaliveTrigger::after(&error));
                        }
                        _ => report(Health::Failing, KeepaliveTrigger::None),
                    }
                }
            }
            sleep(self.interval).await;
        }
    }
}

/// Leaves out what is sent, which may hold a password, and what is expected, which may repeat it.
impl fmt::Debug for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Check").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
