//! Applying what operators write in ZooKeeper: live settings and drain orders.

use std::convert::Infallible;
use std::future::pending;
use std::mem;

use tokio::sync::watch;
use zklb_log::info;
use zklb_registry::{Address, Drain, Registry, Store};

use crate::state::State;

/// An address is advertised only once its settings apply, so no record shows a cap that is overruled.
pub(super) async fn follow_settings(
    state: &State,
    registry: &Registry,
    mut addresses: watch::Receiver<Option<Address>>,
) -> Infallible {
    let mut settings = Store::new(registry).follow();
    settings.settled().await;
    loop {
        let address = addresses.borrow_and_update().clone();
        if let Some(address) = &address {
            let in_force = state.config.settings.overruled_by(settings.get().for_server(address));
            state.direct(|directives| directives.settings = in_force);
        }
        state.counter.set_address(address);
        tokio::select! {
            _ = settings.next() => {}
            _ = addresses.changed() => {}
        }
    }
}

pub(super) async fn follow_drain(state: &State, drain: &Drain) -> Infallible {
    if state.config.ha {
        // A drain would shut out every client, and still keep the standbys waiting.
        return pending().await;
    }
    let mut live = drain.follow();
    loop {
        let order = live.next().await;
        state.direct(|directives| match (mem::replace(&mut directives.drain, order), order) {
            (None, Some(_)) => info!("draining, as ordered"),
            (Some(_), None) => info!("the order to drain is withdrawn"),
            _ => {}
        });
    }
}
