//! The drain of a server that is stopping. It needs no ZooKeeper, and lasts for the drain timeout at most.
//!
//! | Part of the timeout | Sessions | Streams |
//! |---|---|---|
//! | 0 | The record says `draining`. The rebalancer offers each a move, at 1,000 a second, or faster if that would take over a quarter of the timeout. | The same, for those that can be asked to leave. |
//! | 1/2 | Those that are left get their replies and a goodbye. | All that can be asked are asked at once. |
//! | 3/4 | No more requests begin. Clients send them to their next server. | |
//! | 9/10 | | A goodbye no longer waits for a moment at which it loses nothing. |
//! | 1 | The rest are cut off. A request with others behind it fails 100 ms earlier, so that those still get the goodbye. | The rest are cut off. |
//!
//! Keys move from the start too. From 1/2 they wait for no stream, and from 3/4 for no request. Those that are
//! left at 9/10 are released.
//!
//! The server stays listed for at least half a second, so that watchers can tell its leaving from a crash. An
//! active/standby leader waits for neither moves nor watchers, because no standby can admit until it has gone.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep_until, timeout};
use zklb_balance::Offer;
use zklb_log::{plural, warn};
use zklb_registry::Protocol;

use crate::state::State;
use crate::state::status::DRAIN_NOTICE;

pub(super) async fn drain(state: &State, mut connections: JoinSet<()>) {
    let began = state.begin_stop();
    let limit = state.settings().drain_timeout;
    let mut status = state.counter.subscribe();
    let mut empties_within = async |time: Duration| {
        // A session's stragglers are waited for below, with its task.
        let empty = status.wait_for(|now| match state.config.protocol {
            Protocol::Framed => now.count.connections == 0,
            _ => now.open() == 0 && now.half_closed == 0,
        });
        timeout(time.saturating_sub(began.elapsed()), empty).await.is_ok()
    };
    // Streams are counted by the table, because an adopted one has no task among `connections`.
    let mut streams_left = 0;
    if !state.config.ha
        && !empties_within(limit / 2).await
        && state.config.protocol != Protocol::Framed
    {
        state.table.round().for_each(|stream| _ = stream.offer(Offer::ANYWHERE));
        let last_goodbyes_at = state.directives().borrow().last_goodbyes_at().unwrap_or(began);
        if !empties_within(last_goodbyes_at - began).await {
            state.table.reconsider_offers();
            empties_within(limit).await;
        }
        streams_left = state.table.all().len();
    }
    state.stopping.cancel();
    let all_done = async {
        while connections.join_next().await.is_some() {}
        if let Some(keys) = state.keys() {
            keys.all_gone().await;
        }
    };
    if timeout(limit.saturating_sub(began.elapsed()), all_done).await.is_err() || streams_left > 0 {
        let left = plural(connections.len().max(streams_left), "connection");
        let keys = state.counter.status().keys.filter(|keys| *keys > 0);
        let keys = keys.map(|keys| format!(" and {}", plural(keys, "key"))).unwrap_or_default();
        warn!("cutting {left}{keys} off at the drain timeout");
        connections.shutdown().await;
    }
    if state.registered.load(Ordering::Relaxed) && !state.config.ha && state.is_incumbent() {
        sleep_until(began + DRAIN_NOTICE.min(limit)).await;
    }
}
