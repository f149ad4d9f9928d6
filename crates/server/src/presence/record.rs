//! Publishing the server's status as its record in ZooKeeper.

use std::future::pending;
use std::sync::atomic::Ordering;

use zklb_net::reachable_at;
use zklb_registry::{Outage, Record, Registration, Registry, State as RecordState};

use super::OwnLoopback;
use crate::builder::Shedding;
use crate::stage::Stage;
use crate::state::State;
use crate::state::status::{Health, Status};

/// Updates the record until the server retires. The record then stays as it is until a successor has replaced it.
pub(super) async fn keep(state: &State, registry: &Registry, loopback: &OwnLoopback) {
    state.until_stage(|stage| stage >= Stage::Serving).await;
    let registration = register(state, registry, loopback.clone());
    let report = async {
        registration.settled().await;
        state.has_replaced_record.store(true, Ordering::Relaxed);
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

/// The server has a record while it has an address and its health is known. A standby has one only while it is down.
fn register(state: &State, registry: &Registry, loopback: OwnLoopback) -> Registration {
    let zone = state.config.zone.clone();
    let protocol = state.config.protocol;
    let tls = state.config.tls.is_some();
    let program = state.config.upstream.clone();
    let admin = state.config.admin;
    let is_observer = state.config.shedding == Shedding::ThroughListeners;
    let is_ha = state.config.ha;
    let is_last_resort = state.is_last_resort.clone();
    let describe = move |status: &Status| {
        let down = match &status.health {
            Health::Up if !status.standby => None,
            Health::Up | Health::Unknown => return None,
            Health::Down(outage) => {
                Some(Outage { draining: status.is_draining(), standby: is_ha, ..outage.clone() })
            }
        };
        let address = status.address.clone()?;
        let mut record = Record::new(address, protocol);
        record.loopback = loopback.lock().clone();
        record.connections = status.count.connections.max(status.count_at_handover.unwrap_or(0));
        record.revision = status.count.revision;
        record.weight = status.count.weight;
        record.ramp = status.count.ramp;
        record.max_connections = Some(status.published_cap()).filter(|cap| *cap < u32::MAX);
        record.zone = zone.clone();
        record.tls = tls;
        record.leaving = status.leaving;
        record.shed = status.shed;
        record.finishing = status.finishing();
        record.traffic = Some(status.traffic);
        record.work = status.work;
        record.keys = status.keys;
        record.program = program.clone();
        record.admin = admin.and_then(|admin| reachable_at(admin, record.address.host()));
        record.observed = is_observer;
        record.admitting = status.admits_until.is_some();
        record.checked = status.checked;
        record.replication = status.replication.clone();
        record.state = match down {
            Some(_) => RecordState::Down,
            None if status.is_draining() => RecordState::Draining,
            None => RecordState::Up,
        };
        record.down = down;
        record.last_resort = record.state == RecordState::Draining
            && !status.is_ordered
            && is_last_resort.load(Ordering::Relaxed);
        Some(record)
    };
    Registration::start(state.znode.clone(), registry, state.counter.subscribe(), describe)
}
