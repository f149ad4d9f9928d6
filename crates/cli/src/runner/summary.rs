//! What a run counted, and its closing summary.

use std::collections::HashSet;
use std::fmt;
use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use hdrhistogram::{CreationError, Histogram};
use serde::Serialize;
use zklb_client::CallError;

/// The largest time that a histogram records: an hour, in microseconds.
const LONGEST: u64 = 3_600_000_000;

pub(super) struct Stats {
    pub(super) opened: u32,
    pub(super) sent: u64,
    pub(super) errors: u64,
    pub(super) moves: u64,
    /// The number of errors that were replaced by the fallback, or `None` without `--fallback`.
    pub(super) fallbacks: Option<u64>,
    error_kinds: HashSet<Discriminant<CallError>>,
    latency_us: Histogram<u64>,
    failover_us: Histogram<u64>,
}

impl Stats {
    pub(super) fn new(has_fallback: bool) -> Result<Self, CreationError> {
        let histogram = Histogram::new_with_max(LONGEST, 3)?;
        Ok(Self {
            opened: 0,
            sent: 0,
            errors: 0,
            moves: 0,
            fallbacks: has_fallback.then_some(0),
            error_kinds: HashSet::new(),
            latency_us: histogram.clone(),
            failover_us: histogram,
        })
    }

    pub(super) fn answered(&mut self, latency: Duration) {
        self.latency_us.saturating_record(latency.as_micros() as u64);
    }

    pub(super) fn answers(&self) -> u64 {
        self.latency_us.len()
    }

    /// Returns whether this is the first error of its kind.
    pub(super) fn failed(&mut self, error: &CallError) -> bool {
        self.errors += 1;
        self.error_kinds.insert(discriminant(error))
    }

    pub(super) fn failed_over(&mut self, after: Duration) {
        self.failover_us.saturating_record(after.as_micros() as u64);
    }

    pub(super) fn summary(&self) -> Summary {
        Summary {
            opened: self.opened,
            sent: self.sent,
            answered: self.answers(),
            failed: self.sent - self.answers(),
            fallbacks: self.fallbacks,
            failovers: self.failover_us.len(),
            moves: self.moves,
            failover_ms: Percentiles::of(&self.failover_us, |us| us as f64 / 1000.0),
            latency_us: Percentiles::of(&self.latency_us, |us| us),
        }
    }
}

/// Scripts rely on these keys.
#[derive(Serialize)]
pub(crate) struct Summary {
    #[serde(skip)]
    pub(crate) opened: u32,
    sent: u64,
    answered: u64,
    pub(crate) failed: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    fallbacks: Option<u64>,
    failovers: u64,
    moves: u64,
    failover_ms: Percentiles<f64>,
    latency_us: Percentiles<u64>,
}

/// All zero when nothing was measured.
#[derive(Serialize)]
struct Percentiles<T> {
    p50: T,
    p99: T,
    max: T,
}

impl<T> Percentiles<T> {
    fn of(histogram: &Histogram<u64>, unit: impl Fn(u64) -> T) -> Self {
        let at = |quantile| unit(histogram.value_at_quantile(quantile));
        Self { p50: at(0.5), p99: at(0.99), max: at(1.0) }
    }
}

impl<T: fmt::Display> fmt::Display for Percentiles<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "p50 {:.1}, p99 {:.1}, max {:.1}", self.p50, self.p99, self.max)
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { opened, sent, answered, failed, failovers, moves, .. } = self;
        writeln!(f, "sessions     {opened} opened, {failovers} failovers, {moves} moves")?;
        write!(f, "requests     {sent} sent, {answered} answered, {failed} failed")?;
        if let Some(fallbacks) = self.fallbacks {
            write!(f, ", {fallbacks} with the fallback")?;
        }
        if *answered > 0 {
            write!(f, "\nlatency, µs  {}", self.latency_us)?;
        }
        if *failovers > 0 {
            write!(f, "\nfailover, ms {}", self.failover_ms)?;
        }
        Ok(())
    }
}
