//! Measuring the server's work once a second and publishing it, while the server is balanced by that.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;
use zklb_balance::Answers;
use zklb_protocols::{Rates, WorkUnit};
use zklb_registry::settings::Balance;
use zklb_registry::{Protocol, Registry};

use crate::builder::Shedding;
use crate::rebalance::reviews::Reviews;
use crate::state::State;
use crate::state::work::Figure;

const PERIOD: Duration = Duration::from_secs(1);

pub(crate) async fn run(state: &State) {
    let mut changes = state.directives();
    loop {
        let is_wanted = changes.borrow_and_update().settings.balance == Balance::Work;
        state.work.set_wanted(is_wanted);
        state.counter.set_work(is_wanted.then(|| measure(state)));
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
    let mut figure = measured
        .map_or(Figure { unit, rates: None }, |(unit, rates)| Figure::measured(unit, rates));
    let is_failing = measured.is_some() && figure.rates.is_none();
    let may_hang = figure.unit == WorkUnit::Busy && status.count.connections > 0;
    figure.rates.take_if(|rates| may_hang && rates.is_silent());
    state.work.or_reported(figure, is_failing)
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
