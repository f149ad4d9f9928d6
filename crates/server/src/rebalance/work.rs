//! Measuring the server's work once a second and publishing it, while the server is balanced by that.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;
use zklb_balance::Answers;
use zklb_log::warn;
use zklb_protocols::{Rates, WorkUnit};
use zklb_registry::settings::Balance;
use zklb_registry::{Protocol, Registry};

use crate::builder::Shedding;
use crate::rebalance::reviews::Reviews;
use crate::state::State;
use crate::state::work::{Figure, Unknown};

const PERIOD: Duration = Duration::from_secs(1);
/// How many periods a figure may be unknown without a warning.
const WARN_AFTER: u32 = 20;

pub(crate) async fn run(state: &State) {
    let mut changes = state.directives();
    let mut unknown_for = 0_u32;
    loop {
        let is_wanted = changes.borrow_and_update().settings.balance == Balance::Work;
        state.work.set_wanted(is_wanted);
        let figure = is_wanted.then(|| measure(state));
        state.counter.set_work(figure);
        let cause = figure.and_then(|it| it.rates.err()).filter(|cause| *cause != Unknown::Silent);
        unknown_for = if cause.is_some() { unknown_for.saturating_add(1) } else { 0 };
        if let Some(cause) = cause.filter(|_| unknown_for == WARN_AFTER) {
            warn!("this server draws no more than its share by count, since {cause}");
        }
        tokio::select! {
            () = sleep(PERIOD), if is_wanted => {}
            _ = changes.changed() => {}
        }
    }
}

/// Leaves out the connections that have been asked to leave, since their work is about to show elsewhere.
pub(super) fn measure(state: &State) -> Figure {
    let unit = state.work_unit();
    let status = state.counter.status();
    let measured = match state.config.shedding {
        Shedding::ThroughListeners if status.count.connections == 0 => {
            Some((unit, Rates::default()))
        }
        Shedding::ThroughListeners if unit == WorkUnit::Bytes => {
            state.work.of_listeners().or(Some((unit, Rates::steady(status.traffic as f64))))
        }
        Shedding::ThroughListeners => state.work.of_listeners(),
        _ => Some((unit, state.table.staying_work())),
    };
    let unreported = Figure { unit, rates: Err(Unknown::NoListener) };
    let mut figure = measured.map_or(unreported, |(unit, rates)| Figure::measured(unit, rates));
    let may_hang = figure.unit == WorkUnit::Busy && status.count.connections > 0;
    if may_hang && figure.rates.is_ok_and(Rates::is_silent) {
        figure.rates = Err(Unknown::Silent);
    }
    state.work.or_reported(figure)
}

/// For a server that can shed nothing: new connections can still go where there is room for work.
pub(super) async fn publish_surplus(state: &State, registry: &Registry) -> Infallible {
    let mut reviews = Reviews::new(state, registry);
    loop {
        let view = reviews.read(state.table.prefers_own_zone()).await;
        let (_, period) = reviews.decide(view, Answers::default(), 0.0);
        sleep(period).await;
    }
}

impl State {
    /// What is measured of this server's connections.
    pub(crate) fn work_unit(&self) -> WorkUnit {
        match self.config.protocol {
            Protocol::Framed => WorkUnit::Busy,
            _ => WorkUnit::of(self.config.stream_protocol),
        }
    }
}
