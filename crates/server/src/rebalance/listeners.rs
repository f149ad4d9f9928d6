//! Shedding through listeners, for a server that is not on the data path.
//!
//! The server reviews its share as any other does. In place of making offers, it publishes in its record how many
//! connections should leave, and each listener that follows the protocol moves its part. Such a listener is a *mover*.
//! Before the next review the server reads what the movers have asked, and which of those connections are still open.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use zklb_balance::{Answers, Plan};
use zklb_log::{info, plural};
use zklb_protocols::Urgency;
use zklb_registry::{Departures, MoverReport, Movers, Record, Registry, Shed};

use crate::rebalance::reviews::Reviews;
use crate::stage::Stage;
use crate::state::State;
use crate::state::directives::Directives;
use crate::state::metrics::{Event, OfferOutcome};

/// How long after the last move of a round the movers' reports are taken to be in ZooKeeper.
const REPORT_DELAY: Duration = Duration::from_millis(300);
/// How often the reports are read while nothing is leaving, to learn whether any mover is left.
const IDLE_READS: Duration = Duration::from_secs(60);
/// Movers round their parts at random, so a small round may well move nobody. Only so many such rounds in a row show that
/// no connection can be moved.
const EMPTY_ROUNDS: u32 = 4;

/// A service with no movers costs ZooKeeper one watch for each server, and no reads.
pub(super) async fn run(state: &State, registry: &Registry) -> Infallible {
    let movers = Movers::new(registry);
    let mut changes = state.directives();
    if let Some(protocol) = state.config.stream_protocol {
        info!("{protocol} clients are moved by the listeners that are given that protocol too");
    }
    loop {
        let directives = *changes.borrow_and_update();
        let work = async {
            movers.wait_for_any().await;
            match directives.is_draining() {
                true => match drain(state, directives).await {},
                false => level(state, registry, &movers, directives).await,
            }
        };
        tokio::select! {
            () = work => state.counter.set_departures(0, 0),
            _ = changes.changed() => {}
        }
        state.counter.set_shed(None);
    }
}

/// Asks for all connections to leave. The load no longer matters, so every open one counts until it has closed.
async fn drain(state: &State, directives: Directives) -> Infallible {
    state.counter.set_departures(0, 0);
    let of = state.counter.count().connections;
    let shed = request(state, directives, None, of, directives.rate(of));
    state.counter.set_shed(Some(shed));
    if let Some(at) = directives.last_goodbyes_at() {
        sleep_until(at).await;
        state.counter.set_shed(Some(Shed { urgency: urgency(state, directives), ..shed }));
    }
    std::future::pending().await
}

/// Keeps the count true and sheds the excess, until the service has no movers left.
async fn level(state: &State, registry: &Registry, movers: &Movers, directives: Directives) {
    let may_shed = directives.settings.rebalance && directives.stage == Stage::Serving;
    let mut reviews = Reviews::new(state, registry);
    let mut round = None::<Shed>;
    let mut empty_rounds = 0;
    let mut prefers_own_zone = false;
    let mut read_at = Instant::now();
    loop {
        let mut answers = Answers::default();
        if round.is_some() || state.counter.status().finishing() > 0 || read_at <= Instant::now() {
            let Ok(reports) = movers.read().await else {
                sleep(REPORT_DELAY).await;
                continue;
            };
            if reports.is_empty() {
                return;
            }
            read_at = Instant::now() + IDLE_READS;
            prefers_own_zone =
                reports.iter().any(|it| it.zone.is_some() && it.zone == state.config.zone);
            let Departures { asked, leaving, finishing, .. } = total(&reports, &state.znode, round);
            state.counter.set_departures(leaving, finishing);
            if round.take().is_some() {
                empty_rounds = if asked == 0 { empty_rounds + 1 } else { 0 };
                answers = Answers {
                    moved: asked,
                    unwilling: (empty_rounds >= EMPTY_ROUNDS).into(),
                    no_seat: 0,
                };
                note_moves(state, asked);
            }
        }

        let view = if may_shed { reviews.read(prefers_own_zone).await } else { None };
        let (plan, period) = reviews.decide(view, answers, directives.settings.rebalance_tolerance);
        round = plan.and_then(|plan| round_for(plan, period, state, directives));
        state.counter.set_shed(round);
        let moving = round.map_or(Duration::ZERO, |it| it.interval() * it.count.unwrap_or(0));
        sleep(period.max(moving + REPORT_DELAY)).await;
        state.counter.set_shed(None);
    }
}

/// As much of `plan` as the rate of rebalancing allows within `period`.
fn round_for(plan: Plan, period: Duration, state: &State, directives: Directives) -> Option<Shed> {
    let status = state.counter.status();
    let staying = status.count.connections.saturating_sub(status.leaving);
    let rate = directives.settings.rebalance_rate;
    let most = (rate * period.as_secs_f64()).ceil() as u32;
    let count = staying.saturating_sub(plan.target).min(most);
    (count > 0).then(|| request(state, directives, Some(count), staying, rate))
}

fn request(state: &State, directives: Directives, count: Option<u32>, of: u32, rate: f64) -> Shed {
    let urgency = urgency(state, directives);
    Shed { round: Record::revision_now(), count, of, interval_us: (1e6 / rate) as u64, urgency }
}

fn urgency(state: &State, directives: Directives) -> Urgency {
    directives.urgency(state.config.rebalances_streams)
}

/// Adds up what the movers say of the server whose record is `znode`. Only those that were asked in `round` count as asked.
fn total(reports: &[MoverReport], znode: &str, round: Option<Shed>) -> Departures {
    let own = reports.iter().flat_map(|report| &report.servers).filter(|it| it.server == znode);
    own.fold(Departures::default(), |mut total, departures| {
        if let Some(round) = round.filter(|it| it.round == departures.round) {
            total.asked = total.asked.saturating_add(departures.asked).min(round.of);
        }
        total.leaving = total.leaving.saturating_add(departures.leaving);
        total.finishing = total.finishing.saturating_add(departures.finishing);
        total
    })
}

fn note_moves(state: &State, asked: u32) {
    if asked > 0 {
        info!("listeners have asked {} to leave, to level the load", plural(asked, "client"));
    }
    (0..asked).for_each(|_| state.metrics.record(Event::Offered(OfferOutcome::Moved)));
}
