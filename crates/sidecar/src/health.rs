//! Active health checks of a program.
//!
//! [`probe`] makes one check, and [`tracker`] decides from a series of them whether the program is up. A check that
//! this machine cannot make, for lack of descriptors, ports or a name server, leaves the health as it was.

mod mismatch;
pub(crate) mod probe;
mod tracker;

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
use self::tracker::HealthTracker;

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
    /// Sends these bytes to the program. The check then passes only if the program answers.
    pub fn send(self, bytes: impl Into<Bytes>) -> Self {
        Self { send: bytes.into(), ..self }
    }

    /// Requires these bytes somewhere in the first 16 KiB that the program sends.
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

    /// How many checks in a row must pass to bring back a program that has been up before. The default is 1. A program
    /// that keeps going down must also pass for longer each time, from 2 s to a minute.
    pub fn passes(self, passes: NonZeroU32) -> Self {
        Self { passes, ..self }
    }

    /// Checks the program for ever. After each check it reports the health, and whether the failure is a reason to
    /// probe the open connections with keepalives.
    pub(crate) async fn run(
        &self,
        prober: &Prober,
        report: impl Fn(Health, KeepaliveTrigger),
    ) -> Infallible {
        let program = &prober.program;
        let mut tracker = HealthTracker::new(self.failures, self.passes);
        let mut has_warned = false;
        loop {
            match prober.probe(self).await {
                Err(error) if error.is_inconclusive() => {
                    if !mem::replace(&mut has_warned, true) {
                        warn!(
                            "this machine cannot check {program}, so its health stays as it was: {error}"
                        );
                    }
                }
                outcome => {
                    has_warned = false;
                    if tracker.record(outcome.is_ok(), Instant::now().into()) {
                        match &outcome {
                            Ok(()) => info!("{program} is up"),
                            Err(cause) => warn!(
                                "{program} is down, and withdrawn until it {}: {cause}",
                                tracker.recovery_condition()
                            ),
                        }
                    }
                    let (health, keepalive_trigger) = match outcome {
                        _ if tracker.is_up() => (Health::Up, KeepaliveTrigger::None),
                        Err(ProbeError::Silent(_)) => {
                            (Health::Unresponsive, KeepaliveTrigger::None)
                        }
                        Err(ProbeError::Connect(error)) => {
                            (Health::Failing, KeepaliveTrigger::after(&error))
                        }
                        _ => (Health::Failing, KeepaliveTrigger::None),
                    };
                    report(health, keepalive_trigger);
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
