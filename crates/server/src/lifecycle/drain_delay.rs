//! The delay between turning unready and refusing clients, for a server behind a balancer that goes by its readiness.
//!
//! Such a balancer sends connections until several probes have failed, and may not retry one that is refused. So the
//! server goes on admitting meanwhile, and asks no client to reconnect, since it could only be sent back.

use std::convert::Infallible;

use tokio::time::{Instant, timeout, timeout_at};
use zklb_log::info;

use crate::state::State;

/// Ends each delay when its time has come.
pub(super) async fn run(state: &State) -> Infallible {
    let mut directives = state.directives();
    loop {
        // A delay begins and is called off only by a change of the directives.
        directives.mark_unchanged();
        let Some(until) = state.counter.status().admits_until else {
            let _ = directives.changed().await;
            continue;
        };
        if timeout_at(until, directives.changed()).await.is_err() {
            state.counter.set_admits_until(None);
        }
    }
}

/// Turns the server unready ahead of its stop, and waits until a balancer has had time to notice. A supervisor allows
/// only so long for a stop, so a delay that the user has not set lasts no longer than the drain timeout.
pub(crate) async fn announce_stop(state: &State) {
    if !state.drain_delay(state.stage()).is_zero() {
        state.update_directives(|directives| directives.is_stop_announced = true);
    }
    let Some(until) = state.counter.status().admits_until else { return };
    let limit = state.config.drain_delay.unwrap_or(state.settings().drain_timeout);
    let seconds = (until - Instant::now()).min(limit).as_secs_f64().round();
    info!("stopping in {seconds} s, once a balancer has had time to notice");
    let _ = timeout(limit, state.counter.drain_delay_passed()).await;
}
