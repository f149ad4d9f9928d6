//! Applying what operators write in ZooKeeper: live settings and drain orders.

use std::convert::Infallible;
use std::future::pending;
use std::mem;
use std::sync::Arc;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::watch;
use zklb_log::info;
use zklb_registry::{Address, Document, Drain, DrainOrder, Host, Live, Loopback, Registry, Store};

use super::OwnLoopback;
use crate::state::State;

/// Applies the settings and drain orders for the server's current address.
///
/// An address is published only after those have been applied. So no record shows a cap that a live setting overrules,
/// or shows a drained server as up.
pub(super) async fn follow(
    state: &State,
    registry: &Registry,
    mut addresses: watch::Receiver<Option<Address>>,
    loopback: &OwnLoopback,
) -> Infallible {
    let mut settings = Store::new(registry).follow();
    loop {
        let address = addresses.borrow_and_update().clone();
        let advertise = async {
            match &address {
                Some(address) => advertise(state, registry, address, loopback, &mut settings).await,
                None => pending().await,
            }
        };
        tokio::select! {
            never = advertise => match never {},
            Ok(()) = addresses.changed() => state.counter.set_address(None),
        }
    }
}

async fn advertise(
    state: &State,
    registry: &Registry,
    address: &Address,
    own_loopback: &OwnLoopback,
    settings: &mut Live<Arc<Document>>,
) -> Infallible {
    let mut loopback = None;
    if address.host().is_loopback() {
        // The route to ZooKeeper names this host, and is sure to exist once ZooKeeper has answered.
        settings.settled().await;
        loopback = Some(Loopback::own(registry.service().ensemble()).await);
    }
    let host = loopback.as_ref().map(|it| &it.host);
    // All the reads are under way before any is waited for, so they share a round trip.
    let mut orders = DrainOrders::follow(state, registry, address, host);
    settings.settled().await;
    orders.settled().await;
    apply(state, address, &settings.get(), orders.get());
    *own_loopback.lock() = loopback;
    state.counter.set_address(Some(address.clone()));
    loop {
        tokio::select! {
            _ = settings.next() => {}
            () = orders.changed() => {}
        }
        apply(state, address, &settings.get(), orders.get());
    }
}

fn apply(state: &State, address: &Address, settings: &Document, order: Option<DrainOrder>) {
    let in_force = state.config.settings.overruled_by(settings.for_server(address));
    // A client that guesses has not read the settings, and so must not be admitted against them.
    let is_placement_set =
        settings.for_service().policy.is_some() || settings.for_server(address).breaker.is_some();
    state.guesses.lock().set_forbidden(is_placement_set);
    state.update_directives(|directives| {
        directives.settings = in_force;
        match (mem::replace(&mut directives.drain, order), order) {
            (None, Some(_)) => info!("draining, as ordered"),
            (Some(_), None) => info!("the order to drain is withdrawn"),
            _ => {}
        }
    });
    // A server with no program to check is healthy if it runs, and is not on its way out.
    if !state.config.is_checked && state.directives().borrow().stop.is_none() {
        state.counter.set_checked(order.and_then(|order| order.check));
    }
}

/// The drain orders that a server follows. The first that exists is in force.
struct DrainOrders(Vec<Live<Option<DrainOrder>>>);

impl DrainOrders {
    fn follow(state: &State, registry: &Registry, address: &Address, host: Option<&Host>) -> Self {
        if state.config.ha {
            // An active/standby server ignores drain orders. A drained leader would refuse every client, and still keep
            // the standbys waiting.
            return Self(Vec::new());
        }
        let by_id = Drain::of(registry, &state.znode).ok();
        let on_this_host = host.map(|host| Drain::kept(registry, address, Some(host)));
        let on_any_host = Drain::kept(registry, address, None);
        let places = by_id.into_iter().chain(on_this_host).chain([on_any_host]);
        Self(places.map(|place| place.follow()).collect())
    }

    async fn settled(&self) {
        for order in &self.0 {
            order.settled().await;
        }
    }

    fn get(&self) -> Option<DrainOrder> {
        self.0.iter().find_map(Live::get)
    }

    async fn changed(&mut self) {
        let mut changes = FuturesUnordered::from_iter(self.0.iter_mut().map(Live::next));
        if changes.next().await.is_none() {
            pending().await
        }
    }
}
