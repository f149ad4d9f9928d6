//! The record that a server's status makes.

use std::future::pending;
use std::sync::atomic::Ordering;

use tokio::time::sleep;
use zklb_net::reachable_at;
use zklb_registry::{Record, Registration, Registry, State as RecordState};

use super::OwnLoopback;
use crate::stage::Stage;
use crate::state::State;
use crate::state::counter::Status;
use crate::state::traffic::TRAFFIC_PERIOD;

/// Writes the record for as long as the server serves, and then keeps it until a successor has replaced it.
pub(super) async fn keep(state: &State, registry: &Registry, loopback: &OwnLoopback) {
    state.until_stage(|stage| stage >= Stage::Serving).await;
    let registration = register(state, registry, loopback.clone());
    let report = async {
        registration.settled().await;
        state.has_replaced_record.cancel();
        registration.written().await;
        state.registered.store(true, Ordering::Relaxed);
        // An observer reviews its traffic as it samples it.
        if state.config.is_external {
            return pending().await;
        }
        loop {
            sleep(TRAFFIC_PERIOD).await;
            state.review_traffic();
        }
    };
    tokio::select! {
        () = state.until_stage(|stage| stage >= Stage::Retired) => registration.stop_writing(),
        () = report => {}
    }
    state.until_stage(|stage| stage == Stage::Replaced).await;
}

/// There is a record while the server has an address, is up and is no standby.
fn register(state: &State, registry: &Registry, loopback: OwnLoopback) -> Registration {
    let zone = state.config.zone.clone();
    let protocol = state.config.protocol;
    let tls = state.config.tls.is_some();
    let is_external = state.config.is_external;
    let program = state.config.forwarding.as_ref().map(|it| it.program.clone());
    let admin = state.config.admin;
    let is_removed = state.is_removed.clone();
    let describe = move |status: &Status| {
        let address = status.address.clone().filter(|_| !status.standby && !status.is_down())?;
        let mut record = Record::new(address, protocol);
        record.loopback = loopback.lock().clone();
        record.connections = status.count.connections;
        record.revision = status.count.revision;
        record.weight = status.count.weight;
        record.ramp = status.count.ramp;
        record.max_connections = Some(status.cap).filter(|cap| *cap < u32::MAX);
        record.zone = zone.clone();
        record.tls = tls;
        record.leaving = status.leaving;
        record.finishing = status.finishing();
        record.traffic = Some(status.traffic);
        record.program = program.clone();
        record.admin = admin.and_then(|admin| reachable_at(admin, record.address.host()));
        record.state = if status.is_draining() { RecordState::Draining } else { RecordState::Up };
        let is_taken_out = status.is_ordered || is_removed.load(Ordering::Relaxed);
        record.last_resort = is_external && status.is_draining() && !is_taken_out;
        Some(record)
    };
    Registration::start_as(state.znode.clone(), registry, state.counter.subscribe(), describe)
}
