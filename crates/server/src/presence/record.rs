//! The record that a server's status makes.

use zklb_registry::{Record, Registration, Registry, State as RecordState};

use crate::state::State;
use crate::state::counter::Status;

/// Keeps the record in ZooKeeper while the server has an address, is up and is no standby.
pub(super) fn register(state: &State, registry: &Registry) -> Registration {
    let (zone, protocol) = (state.config.zone.clone(), state.config.protocol);
    let (tls, is_external) = (state.config.tls.is_some(), state.config.is_external);
    let program = state.config.forwarding.as_ref().map(|it| it.program.clone());
    let describe = move |status: &Status| {
        let address = status.address.clone().filter(|_| !status.standby && !status.is_down())?;
        let mut record = Record::new(address, protocol);
        record.connections = status.count.connections;
        record.revision = status.count.revision;
        record.weight = status.count.weight;
        record.ramp = status.count.ramp;
        record.max_connections = Some(status.cap).filter(|cap| *cap < u32::MAX);
        record.zone = zone.clone();
        record.tls = tls;
        record.leaving = status.leaving;
        record.program = program.clone();
        record.state = if status.is_draining() { RecordState::Draining } else { RecordState::Up };
        record.last_resort = is_external && status.is_draining() && !status.is_ordered;
        Some(record)
    };
    Registration::start(registry, state.counter.subscribe(), describe)
}
