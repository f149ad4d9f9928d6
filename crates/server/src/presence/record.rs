//! Publishing the server's status as its record in ZooKeeper.

use std::future::pending;
use std::sync::atomic::Ordering;

use zklb_net::reachable_at;
use zklb_registry::{Record, Registration, Registry, State as RecordState};

use super::OwnLoopback;
use crate::stage::Stage;
use crate::state::State;
use crate::state::counter::Status;

/// Updates the record until the server retires. The record then stays as it is until a successor has replaced it.
pub(super) async fn keep(state: &State, registry: &Registry, loopback: &OwnLoopback) {
    state.until_stage(|stage| stage >= Stage::Serving).await;
    let registration = register(state, registry, loopback.clone());
    let report = async {
        registration.settled().await;
        state.has_replaced_record.cancel();
        registration.written().await;
        state.registered.store(true, Ordering::Relaxed);
        pending().await
    };
    tokio::select! {
        () = state.until_stage(|stage| stage >= Stage::Retired) => registration.stop_writing(),
        () = report => {}
    }
    state.until_stage(|stage| stage == Stage::Replaced).await;
}

/// The server has a record while it has an address, is up, and is not a standby.
fn register(state: &State, registry: &Registry, loopback: OwnLoopback) -> Registration {
    let zone = state.config.zone.clone();
    let protocol = state.config.protocol;
    let tls = state.config.tls.is_some();
    let program = state.config.upstream.clone();
    let admin = state.config.admin;
    let is_last_resort = state.is_last_resort.clone();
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
        record.shed = status.shed;
        record.finishing = status.finishing();
        record.traffic = Some(status.traffic);
        record.program = program.clone();
        record.admin = admin.and_then(|admin| reachable_at(admin, record.address.host()));
        record.state = if status.is_draining() { RecordState::Draining } else { RecordState::Up };
        record.last_resort =
            status.is_draining() && !status.is_ordered && is_last_resort.load(Ordering::Relaxed);
        Some(record)
    };
    Registration::start(state.znode.clone(), registry, state.counter.subscribe(), describe)
}
