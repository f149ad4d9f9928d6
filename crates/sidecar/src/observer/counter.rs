//! When an observer counts, and at which moment a count was true.
//!
//! It counts every 25 ms while connections open and close on its host, within a [budget](super::cpu_budget) of
//! processor time, and otherwise once a second.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use zklb_log::warn;
use zklb_registry::Record;
use zklb_server::extension::{ExternalServer, TRAFFIC_PERIOD};

use crate::error::Error;
use crate::health::probe::Prober;
use crate::observer::cpu_budget::CpuBudget;
use crate::observer::diagnostics::{churn, sockets_on_port};
use crate::observer::socket_count::{Socket, SocketCount};
use crate::observer::traffic::{self, Sample};

const PAUSE: Duration = Duration::from_millis(25);
/// A count is taken this often even with no sign of a change.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Listeners tell by a count's time which of their connections it includes. So a count that the scheduler has held
/// up for longer than this is taken again, once.
const MAX_DELAY: Duration = Duration::from_millis(2);

#[derive(Clone, Debug)]
pub(crate) struct Counter {
    pub(crate) program: SocketAddr,
    pub(crate) prober: Arc<Prober>,
}

pub(crate) struct Reading {
    pub(crate) count: SocketCount,
    pub(crate) revision: u64,
    /// The bytes of each socket so far, if they were asked for.
    sample: Sample,
    /// The processor time that it took.
    cost: Duration,
    was_held_up: bool,
}

impl Counter {
    pub(crate) async fn keep(&self, server: &ExternalServer) -> Infallible {
        let mut last = None;
        let mut is_failing = false;
        let mut budget = CpuBudget::new(Instant::now());
        let mut sampled = None::<(Instant, Sample)>;
        loop {
            let churn_before = churn();
            let samples = sampled.as_ref().is_none_or(|(at, _)| at.elapsed() >= TRAFFIC_PERIOD);
            let Reading { count, revision, sample, cost, .. } = match self.count(samples).await {
                Ok(counted) => counted,
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        warn!("{}; the count is stale", Error::Diagnostics(error));
                    }
                    sleep(LONGEST_PAUSE).await;
                    continue;
                }
            };
            is_failing = false;
            let before = last.replace(count);
            if !count.is_listening && before.is_none_or(|before| before.is_listening) {
                warn!(
                    "nothing listens on port {} here, so there is nothing to count",
                    self.program.port()
                );
            }
            if before != Some(count) {
                server.counted(count.connections, revision);
            }
            let counted_at = Instant::now();
            if samples {
                sampled.inspect(|(_, earlier)| server.measured(traffic::between(earlier, &sample)));
                sampled = Some((counted_at, sample));
            }
            sleep(budget.spend(cost, counted_at).max(PAUSE)).await;
            while churn_before.is_some()
                && churn() == churn_before
                && counted_at.elapsed() < LONGEST_PAUSE
            {
                sleep(PAUSE).await;
            }
        }
    }

    /// Takes one count. If it also `samples` each socket's bytes, it costs more.
    pub(crate) async fn count(&self, samples: bool) -> io::Result<Reading> {
        // The count waits for a check's command to end, so that it leaves out that command's connections.
        let _no_command = timeout(LONGEST_PAUSE, self.prober.traces().command.lock()).await;
        let counter = self.clone();
        let count = move || match counter.read(samples)? {
            Reading { was_held_up: true, cost, .. } => {
                counter.read(samples).map(|again| Reading { cost: cost + again.cost, ..again })
            }
            reading => Ok(reading),
        };
        spawn_blocking(count).await?
    }

    fn read(&self, samples: bool) -> io::Result<Reading> {
        let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let used_before = used();
        let probe_port = || *self.prober.traces().port.lock();
        let probe = probe_port();
        let began = Record::revision_now();
        let sockets = sockets_on_port(self.program.port(), samples)?;
        let ended = Record::revision_now();
        let cost = used().saturating_sub(used_before);

        let mut sample = Sample::new();
        let mut count = SocketCount::of(
            &sockets,
            self.program.ip().to_canonical(),
            &[probe, probe_port()],
            |socket: &Socket| sample.extend(socket.volume),
        );
        let own_connections = self.prober.traces().own_connections.load(Ordering::Relaxed);
        count.connections = count.connections.saturating_sub(own_connections);
        let was_held_up = Duration::from_micros(ended.saturating_sub(began)) > cost + MAX_DELAY;
        Ok(Reading { count, revision: began.midpoint(ended), sample, cost, was_held_up })
    }
}
