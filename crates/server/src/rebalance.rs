//! The task that decides when connections should leave: all of them in a drain or an outage of the program, and
//! otherwise those over the server's fair share.
//!
//! About once a second, a server that has connections reads its [`peers`], and its [`Rebalancer`] turns their loads
//! into a plan. [`offers`] carries the plan out at the configured rate. The rules are in `zklb_balance`, and do no I/O.
//!
//! Nothing moves for balance while ZooKeeper is away, is slow, or does not list this server, since the list may then be
//! wrong. A drain needs no ZooKeeper.

mod listeners;
mod offers;
pub(crate) mod peers;
mod reviews;
pub(crate) mod slow_start;
pub(crate) mod work;

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use zklb_balance::{Answers, Plan};
use zklb_log::{info, plural, warn};
use zklb_net::Backoff;
use zklb_protocols::has_lossless_moves;
use zklb_registry::settings::Balance;
use zklb_registry::{Peers, Protocol, Registry};

use crate::builder::Shedding;
use crate::rebalance::offers::Offers;
use crate::rebalance::reviews::Reviews;
use crate::stage::Stage;
use crate::state::State;
use crate::state::directives::Directives;

/// How often a server whose program is down looks for a peer that could take its clients.
const PEER_SEARCH: Duration = Duration::from_secs(1);

pub(crate) async fn run(state: &State) -> Infallible {
    if let (Shedding::ThroughListeners, Some(registry)) = (state.config.shedding, &state.registry) {
        return listeners::run(state, registry).await;
    }
    let mut offers = Offers::new(state);
    let mut changes = state.directives();
    let mut was_emptying = false;
    let moves_without_loss = state.config.stream_protocol.is_some_and(has_lossless_moves);
    let moves_for_balance = moves_without_loss
        || state.config.stream_protocol.is_some() && state.config.rebalances_streams;
    if let Some(protocol) = state.config.stream_protocol
        && !(moves_for_balance || state.config.ha)
    {
        info!(
            "{protocol} clients are moved only in a drain, since a move can lose messages; \
             --rebalance-streams also moves them for balance"
        );
    }
    loop {
        let directives = *changes.borrow_and_update();
        let is_emptying = directives.is_draining() || directives.outage.is_some();
        if std::mem::replace(&mut was_emptying, is_emptying) || is_emptying {
            state.table.reconsider_offers();
        }
        let work = async {
            match &state.registry {
                Some(registry)
                    if state.config.shedding == Shedding::Never
                        && directives.settings.balance == Balance::Work =>
                {
                    work::publish_surplus(state, registry).await
                }
                // An active server moves nothing, because no standby admits before it has resigned.
                _ if state.config.ha || state.config.shedding == Shedding::Never => pending().await,
                _ if directives.is_draining() && directives.stage != Stage::Paused => {
                    state.counter.drain_delay_passed().await;
                    drain(state, &mut offers, directives).await
                }
                // The clients reconnect to the successor, after which this server can end.
                _ if directives.stage == Stage::Replaced && moves_for_balance => {
                    drain(state, &mut offers, directives).await
                }
                Some(registry)
                    if directives.outage.is_some()
                        && directives.stage == Stage::Serving
                        && moves_without_loss =>
                {
                    state.counter.drain_delay_passed().await;
                    evacuate(state, &mut offers, directives, registry).await
                }
                Some(registry)
                    if (directives.settings.rebalance
                        || directives.settings.balance == Balance::Work)
                        && directives.stage == Stage::Serving
                        && directives.outage.is_none() =>
                {
                    rebalance(state, &mut offers, directives, registry).await
                }
                _ => {
                    offers.await_answers().await;
                    pending().await
                }
            }
        };
        tokio::select! {
            never = work => match never {},
            _ = changes.changed() => {}
        }
    }
}

/// Offers every connection a move, again and again. This needs no ZooKeeper, since the clients know where else to go.
async fn drain(state: &State, offers: &mut Offers<'_>, directives: Directives) -> Infallible {
    let rate = directives.rate(state.counter.count().connections);
    let mut backoff = Backoff::default();
    let mut is_stuck = false;
    loop {
        offers.take_answers();
        offers.execute(Plan::evict(0), rate).await;
        let answers = offers.take_answers();
        if answers.moved > 0 {
            backoff.reset();
        } else if answers.all_declined()
            && state.config.protocol == Protocol::Framed
            && !std::mem::replace(&mut is_stuck, true)
        {
            let left = plural(state.counter.count().connections, "session");
            warn!("no other server takes the {left} still here");
        }
        sleep(backoff.next_pause()).await;
    }
}

/// Asks the clients of a program that is down to leave, while another server has room for them. With none, they are
/// better off with a program that may still answer them.
async fn evacuate(
    state: &State,
    offers: &mut Offers<'_>,
    directives: Directives,
    registry: &Registry,
) -> Infallible {
    let mut reader = Peers::new(registry);
    loop {
        let connections = state.counter.count().connections;
        if connections > 0
            && let Some((_, peers)) = peers::read(state, registry, &mut reader, false).await
            && peers.iter().any(|(peer, _)| peer.count.connections < peer.cap)
        {
            let round = offers.execute(Plan::evict(0), directives.rate(connections));
            let _ = timeout_at(Instant::now() + PEER_SEARCH, round).await;
        }
        offers.take_answers();
        sleep(PEER_SEARCH).await;
    }
}

async fn rebalance(
    state: &State,
    offers: &mut Offers<'_>,
    directives: Directives,
    registry: &Registry,
) -> Infallible {
    let is_framed = state.config.protocol == Protocol::Framed;
    offers.take_asked();
    let mut reviews = Reviews::new(state, registry);
    loop {
        let view = reviews.read(state.table.prefers_own_zone()).await;
        let answers = offers.take_answers();
        match answers.moved {
            0 => {}
            moved if is_framed => info!("moved {} to other servers", plural(moved, "session")),
            reset if state.config.shedding == Shedding::Reset => {
                info!("reset {} to level the load", plural(reset, "stream"))
            }
            left => info!("{} left when asked to", plural(left, "client")),
        }
        // A stream counts as moved from when it is asked, however long it then takes to end.
        let asked = offers.take_asked();
        let answers = if is_framed { answers } else { Answers { moved: asked, ..answers } };
        let (plan, period) = reviews.decide(view, answers, directives.settings.rebalance_tolerance);
        let next_review = Instant::now() + period;
        // A server that moves nothing still reviews its work, by which new connections are placed.
        if let Some(plan) = plan.filter(|_| directives.settings.rebalance) {
            let rate = directives.settings.rebalance_rate;
            let _ = timeout_at(next_review, offers.execute(plan, rate)).await;
        }
        sleep_until(next_review).await;
    }
}
