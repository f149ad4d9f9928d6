//! All that a server does in ZooKeeper.
//!
//! It finds the [`address`] to advertise, follows the settings and drain orders for that address ([`control`]), and
//! then publishes its [`record`]. An active/standby server also runs for election ([`standby`]).

pub(crate) mod address;
mod control;
mod record;
mod standby;

use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use zklb_election::Locks;
use zklb_registry::{Drain, Loopback};

use crate::stage::Stage;
use crate::state::State;

/// How long a stopping server tries to delete its drain order. One that is left over is deleted by a later order.
const WITHDRAW_WITHIN: Duration = Duration::from_millis(500);

/// Identifies this host's loopback, if the advertised address is on it. It is set before that address is published.
type OwnLoopback = Arc<Mutex<Option<Loopback>>>;

/// Keeps the server in ZooKeeper until it has `drained`, and then takes it out.
pub(crate) async fn keep(state: &State, local_addr: SocketAddr, drained: &CancellationToken) {
    let Some(registry) = &state.registry else { return };
    let service = registry.service();
    let locks = state.config.ha.then(|| Locks::open(service.zookeeper().clone()));
    let candidacy = async {
        match &locks {
            Some(locks) => {
                state.until_stage(|stage| stage >= Stage::Serving).await;
                standby::run(state, registry, locks).await;
            }
            None => pending().await,
        }
    };
    let loopback = OwnLoopback::default();
    let Ok(drain) = Drain::of(registry, &state.znode) else { return };
    let tasks = async {
        tokio::join!(
            address::follow(state, service, local_addr, &state.advertised),
            control::follow(state, registry, state.advertised.subscribe(), &loopback),
            record::keep(state, registry, &loopback),
            candidacy,
        )
    };
    drained.run_until_cancelled(tasks).await;

    if state.is_incumbent() && state.directives().borrow().drain.is_some() {
        let _ = timeout(WITHDRAW_WITHIN, drain.withdraw()).await;
    }
    // The record is deleted before the leadership is resigned, so that the next leader's record is never listed beside
    // it.
    registry.close().await;
    *state.term.lock() = None;
    if let Some(locks) = locks {
        locks.close().await;
    }
}
