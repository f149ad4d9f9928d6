//! Shedding through listeners, for a server that is not on the data path.
//!
//! The server reviews its share as any other does. In place of making offers, it publishes in its record how many
//! connections should leave, and each listener that follows the protocol moves its part. Such a listener is a *mover*.
//! Before the next review the server reads what the movers have asked, and which of those connections are still open.

mod reports;

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use tokio::time::{sleep, sleep_until};
use zklb_balance::{Answers, Plan};
use zklb_log::{info, plural};
use zklb_protocols::Urgency;
use zklb_registry::settings::Balance;
use zklb_registry::{Movers, Record, Registry, Shed, ShedWork};

use self::reports::Reports;
use crate::rebalance::reviews::Reviews;
use crate::rebalance::work::publish_surplus;
use crate::stage::Stage;
use crate::state::State;
use crate::state::directives::Directives;
use crate::state::metrics::{Event, OfferOutcome};

/// How long after the last move of a round the movers' reports are taken to be in ZooKeeper.
const REPORT_DELAY: Duration = Duration::from_millis(300);
/// How often the reports are read in a drain.
const DRAIN_READS: Duration = Duration::from_secs(1);
/// Movers round their parts at random, so a round of one moves nobody about half of the time. Only so many such rounds
/// in a row show that no connection can be moved.
const EMPTY_ROUNDS: u32 = 16;

/// A service with no movers costs ZooKeeper one watch for each server, and no reads.
pub(super) async fn run(state: &State, registry: &Registry) -> Infallible {
    let movers = Movers::new(registry);
    let mut changes = state.directives();
    if let Some(protocol) = state.config.stream_protocol {
        info!("{protocol} clients are moved by the listeners that are given that protocol too");
    }
    let mut reports = Reports::new(state, &movers);
    loop {
        let directives = *changes.borrow_and_update();
        let work = async {
            if !reports.has_movers {
                tokio::select! {
                    () = movers.wait_for_any() => {}
                    never = publish_surplus(state, registry), if directives.settings.balance == Balance::Work => match never {},
                }
            }
            reports.follow();
            match directives.is_draining() || directives.outage.is_some() {
                true => drain(state, &mut reports, directives).await,
                false => level(state, registry, &mut reports, directives).await,
            }
            state.counter.set_shed(None);
            sleep(REPORT_DELAY).await;
        };
        tokio::select! {
            () = work => {}
            _ = changes.changed() => state.counter.set_shed(None),
        }
    }
}

/// Asks for all connections to leave, until the service has no movers left.
async fn drain(state: &State, reports: &mut Reports<'_>, directives: Directives) {
    let of = state.counter.count().connections;
    let shed = request(state, directives, None, of, directives.rate(of));
    state.counter.set_shed(Some(shed));
    let escalate = async {
        if let Some(at) = directives.last_goodbyes_at() {
            sleep_until(at).await;
            state.counter.set_shed(Some(Shed { urgency: urgency(state, directives), ..shed }));
        }
        pending().await
    };
    let follow = async {
        while state.counter.status().open() > 0 && reports.read(None).await.is_some() {
            sleep(DRAIN_READS).await;
        }
        if reports.has_movers {
            pending().await
        }
    };
    tokio::select! {
        () = escalate => {}
        () = follow => {}
    }
}

/// Keeps the count true and sheds the excess, until the service has no movers left.
async fn level(
    state: &State,
    registry: &Registry,
    reports: &mut Reports<'_>,
    directives: Directives,
) {
    let is_by_work = directives.settings.balance == Balance::Work;
    let may_shed =
        (directives.settings.rebalance || is_by_work) && directives.stage == Stage::Serving;
    let mut reviews = Reviews::new(state, registry);
    let mut round = None::<Shed>;
    let mut empty_rounds = 0;
    loop {
        let mut answers = Answers::default();
        if round.is_some() || reports.is_due(is_by_work) {
            let Some(asked) = reports.read(round).await else { return };
            if round.is_some() {
                empty_rounds = if asked == 0 { empty_rounds + 1 } else { 0 };
                answers.moved = asked;
                answers.unwilling = (empty_rounds >= EMPTY_ROUNDS).into();
                note_moves(state, asked);
            }
        }

        let is_primary = state.counter.status().replication.is_some_and(|it| it.is_primary());
        let may_shed = may_shed && (reports.mixes_roles || !is_primary);
        let view = if may_shed { reviews.read(reports.is_zoned).await } else { None };
        let (plan, period) = reviews.decide(view, answers, directives.settings.rebalance_tolerance);
        let plan = plan.filter(|_| directives.settings.rebalance);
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
    let measured = state.work.of_listeners().map_or(0.0, |(_, rates)| rates.lasting);
    let work = plan.trim.map(|trim| ShedWork::new(trim, measured));
    (count > 0).then(|| Shed { work, ..request(state, directives, Some(count), staying, rate) })
}

fn request(state: &State, directives: Directives, count: Option<u32>, of: u32, rate: f64) -> Shed {
    let urgency = urgency(state, directives);
    Shed {
        round: Record::revision_now(),
        count,
        of,
        interval_us: (1e6 / rate) as u64,
        urgency,
        work: None,
    }
}

fn urgency(state: &State, directives: Directives) -> Urgency {
    directives.urgency(state.config.rebalances_streams)
}

fn note_moves(state: &State, asked: u32) {
    if asked > 0 {
        info!("listeners have asked {} to leave, to level the load", plural(asked, "client"));
    }
    (0..asked).for_each(|_| state.metrics.record(Event::Offered(OfferOutcome::Moved)));
}
