//! A server's own work: where its figure comes from, and what of it is published.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use zklb_protocols::{Rates, WorkUnit};
use zklb_registry::WorkFigure;

use super::State;

/// A figure from the program or from listeners is stale after this long.
const STALE_AFTER: Duration = Duration::from_secs(15);
/// A record can hold no more than this.
const LARGEST_REPORT: f64 = 1e13;
/// A published rate is kept until the true one differs by more than this fraction, which spares ZooKeeper most writes.
const TOLERANCE: f64 = 0.02;

/// Work, and what it counts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Figure {
    pub(crate) unit: WorkUnit,
    pub(crate) rates: Result<Rates, Unknown>,
}

/// Why a server has no figure of work.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Unknown {
    /// What has been measured all the same is a lower bound.
    #[error("most of its requests fail or last over 10 s")]
    Failing(Rates),
    #[error("it answers next to nothing")]
    Silent,
    #[error("its connections do not come through listeners that have its --protocol")]
    NoListener,
    #[error("its program has reported no valid figure for 15 s")]
    Unreported,
}

impl Figure {
    /// The figure of connections whose work adds up to `measured`.
    pub(crate) fn measured(unit: WorkUnit, measured: Rates) -> Self {
        let allow = |factor| {
            let mut rates = measured;
            rates.lasting *= factor;
            rates.recent *= factor;
            rates
        };
        Self {
            unit,
            rates: measured.allowance_for_failures().map(allow).ok_or(Unknown::Failing(measured)),
        }
    }

    /// What to publish in place of `published`.
    pub(super) fn revise(self, published: Option<WorkFigure>) -> WorkFigure {
        let rate = self.rates.ok().map(|Rates { lasting, .. }| {
            let tolerance = TOLERANCE * lasting.max(self.unit.floor());
            let last = published.filter(|it| it.unit == self.unit).and_then(|it| it.rate);
            last.filter(|last| (f64::from(*last) - lasting).abs() <= tolerance)
                .unwrap_or(lasting.into())
        });
        WorkFigure { unit: self.unit, rate, surplus: published.map_or(0, |it| it.surplus) }
    }
}

/// What a server knows of its work, beyond what its own connections have measured.
#[derive(Debug, Default)]
pub(crate) struct WorkSources {
    /// Set while the server is balanced by work. Until then sessions do not time their requests.
    is_wanted: AtomicBool,
    /// Set once the program has reported a figure, or is expected to.
    is_reported: AtomicBool,
    reported: Mutex<Option<(Rates, Instant)>>,
    of_listeners: Mutex<Option<(WorkUnit, Rates, Instant)>>,
}

impl WorkSources {
    pub(crate) fn is_wanted(&self) -> bool {
        self.is_wanted.load(Ordering::Relaxed)
    }

    pub(crate) fn set_wanted(&self, is_wanted: bool) {
        self.is_wanted.store(is_wanted, Ordering::Relaxed);
    }

    /// Takes in what listeners have measured, if that covers the server's connections.
    pub(crate) fn set_of_listeners(&self, measured: Option<(WorkUnit, Rates)>) {
        *self.of_listeners.lock() = measured.map(|(unit, rates)| (unit, rates, Instant::now()));
    }

    pub(crate) fn of_listeners(&self) -> Option<(WorkUnit, Rates)> {
        let (unit, rates, at) = (*self.of_listeners.lock())?;
        (at.elapsed() < STALE_AFTER).then_some((unit, rates))
    }

    /// The program's own figure in place of the `measured` one, if it reports any.
    pub(crate) fn or_reported(&self, measured: Figure) -> Figure {
        if !self.is_reported.load(Ordering::Relaxed) {
            return measured;
        }
        let fresh = self.reported.lock().filter(|(_, at)| at.elapsed() < STALE_AFTER);
        let rates = match measured.rates {
            Err(Unknown::Failing(_)) => {
                Err(Unknown::Failing(fresh.map_or_else(Rates::default, |(rates, _)| rates)))
            }
            _ => fresh.map(|(rates, _)| rates).ok_or(Unknown::Unreported),
        };
        Figure { unit: WorkUnit::Reported, rates }
    }
}

/// Lets a program say how much work it has, in place of the figure that its server measures. That matters only under
/// [`Balance::Work`](crate::Balance::Work).
#[derive(Clone, Debug)]
pub struct WorkReporter(Arc<State>);

impl WorkReporter {
    pub(crate) fn new(state: Arc<State>) -> Self {
        Self(state)
    }

    /// Has the server balanced by its count until the first report, and not by what it measures.
    pub fn expect_reports(&self) {
        self.0.work.is_reported.store(true, Ordering::Relaxed);
    }

    /// Reports the present work, such as the cores in use or the length of a queue. Every server of the service must
    /// report the same quantity, every few seconds: after 15 s without a figure, a server is balanced by its count. A
    /// number that is not from 0 to 10¹³ is ignored.
    pub fn report(&self, work: f64) {
        self.expect_reports();
        if (0.0..LARGEST_REPORT).contains(&work) {
            let mut reported = self.0.work.reported.lock();
            let rates = reported
                .map_or(Rates::steady(work), |(rates, at)| rates.follow(work, at.elapsed()));
            *reported = Some((rates, Instant::now()));
        }
    }
}
