//! One server, as an operator is shown it.

use std::num::NonZeroU32;

use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};
use zklb_registry::{
    Address, Entry, Locality, Outage, Protocol, Record, Replication, State, WorkFigure,
};

/// One server's record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerStatus {
    /// The name of its znode.
    pub id: String,
    /// Its host.
    pub address: String,
    /// Its port.
    pub port: u16,
    /// Its host and port, as a client dials them.
    pub endpoint: String,
    /// What an operator calls it: the host and port of its program, which are not a forwarder's own.
    pub name: String,
    /// What it is, in plain words. `None` for a server of sessions.
    pub kind: Option<&'static str>,
    /// The IP address of the only host that can use it, if it is on loopback and ZooKeeper is not.
    pub loopback_host: Option<String>,
    /// Its open connections, including seats, which are places reserved for clients that are still choosing a server.
    pub connections: u32,
    /// The connections that no longer count as load, though something still runs on them.
    pub finishing: u32,
    /// The most connections that it admits.
    pub max_connections: Option<u32>,
    /// Its capacity relative to its peers.
    pub weight: NonZeroU32,
    /// The percentage of its weight that counts. It is under 100 during a slow start.
    pub ramp: u8,
    /// The zone in which it runs.
    pub zone: Option<String>,
    /// Whether it takes new sessions.
    pub state: State,
    /// Why its program is down, and since when.
    pub down: Option<Outage>,
    /// What it is to its database, unless it is down: "primary", "replica" or "lagging replica".
    pub role: Option<&'static str>,
    /// How far a replica is behind its primary, if that is known.
    pub lag_ms: Option<u64>,
    /// The protocol that it speaks.
    pub protocol: Protocol,
    /// Whether it takes only TLS.
    pub tls: bool,
    /// The program behind it, if it is a forwarder.
    pub program: Option<String>,
    /// Whether it publishes a count. If not, `connections` is 0 and means nothing, and its JSON is null.
    pub is_counted: bool,
    /// The bytes a second that have lately passed it in both directions, roughly, if it measures them.
    pub traffic: Option<u64>,
    /// Its work, if it is balanced by that.
    pub work: Option<WorkFigure>,
    /// How many keys it owns, if it serves keys.
    pub keys: Option<u32>,
    /// Where its metrics are, as `host:port`.
    pub admin: Option<String>,
}

impl ServerStatus {
    /// Whether it has been ordered to drain or is stopping, be its program up or down.
    pub fn is_draining(&self) -> bool {
        self.state.is_draining(self.down.as_ref())
    }

    /// How much work it has of late, if it is balanced by that and has a figure.
    pub fn work_rate(&self) -> Option<f64> {
        self.work?.rate.map(f64::from)
    }

    /// Its connections, as so many mean ones as would do its work if it is balanced by that.
    pub fn weighted_connections(&self) -> u32 {
        self.connections.saturating_add_signed(self.work.map_or(0, |work| work.surplus))
    }

    pub(super) fn of(Entry { id, record, .. }: &Entry, locality: &Locality) -> Self {
        // Another host's loopback address is left out. Whoever scraped it would get the metrics of a process on their
        // own host.
        let admin =
            record.admin.as_ref().filter(|it| !it.host().is_loopback() || locality.reaches(record));
        let replication = record.replication.as_ref().filter(|_| record.state != State::Down);
        Self {
            id: id.clone(),
            address: record.address.host().as_str().into(),
            port: record.address.port(),
            endpoint: record.address.to_string(),
            name: name_of_program(record).to_string(),
            kind: kind_of(record),
            loopback_host: record.loopback.as_ref().and_then(|it| Some(it.host.ip()?.to_string())),
            connections: record.connections,
            finishing: record.finishing,
            max_connections: record.max_connections,
            weight: record.weight,
            ramp: record.ramp,
            zone: record.zone.clone(),
            state: record.state,
            down: record.down.clone(),
            role: replication.map(role_of),
            lag_ms: replication.and_then(|it| it.lag_ms),
            protocol: record.protocol,
            tls: record.tls,
            program: record.program.as_ref().map(Address::to_string),
            is_counted: record.is_counted(),
            traffic: record.traffic,
            work: record.work,
            keys: record.keys,
            admin: admin.map(Address::to_string),
        }
    }
}

/// A program on its forwarder's loopback is named by the forwarder's host.
fn name_of_program(Record { address, program, .. }: &Record) -> Address {
    match program {
        Some(program) if program.host().is_loopback() || program.host().is_wildcard() => {
            Address::new(address.host().clone(), program.port())
        }
        _ => program.as_ref().unwrap_or(address).clone(),
    }
}

fn role_of(replication: &Replication) -> &'static str {
    match (replication.is_primary(), replication.is_lagging) {
        (true, _) => "primary",
        (false, false) => "replica",
        (false, true) => "lagging replica",
    }
}

fn kind_of(record: &Record) -> Option<&'static str> {
    Some(match record.protocol {
        Protocol::Framed => return None,
        Protocol::Stream => "forwarded",
        Protocol::Tcp if record.program.is_some() => "forwarded for any client",
        Protocol::Tcp if record.observed => "observed",
        Protocol::Tcp if record.is_counted() => "dialled directly",
        Protocol::Tcp => "of another registry",
        _ => "of an unknown kind",
    })
}

// This is not derived, because the value of `connections` depends on another field.
impl Serialize for ServerStatus {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let finishing = Some(self.finishing).filter(|count| *count > 0);
        let optional = [
            finishing.is_some(),
            self.kind.is_some(),
            self.down.is_some(),
            self.role.is_some(),
            self.lag_ms.is_some(),
            self.program.is_some(),
            self.traffic.is_some(),
            self.work.is_some(),
            self.work_rate().is_some(),
            self.keys.is_some(),
            self.admin.is_some(),
            self.loopback_host.is_some(),
        ];
        let length = 13 + optional.into_iter().map(usize::from).sum::<usize>();
        let mut fields = serializer.serialize_struct("ServerStatus", length)?;
        fields.serialize_field("id", &self.id)?;
        fields.serialize_field("address", &self.address)?;
        fields.serialize_field("port", &self.port)?;
        fields.serialize_field("endpoint", &self.endpoint)?;
        fields.serialize_field("name", &self.name)?;
        fields.serialize_field("connections", &self.is_counted.then_some(self.connections))?;
        fields.serialize_field("max_connections", &self.max_connections)?;
        fields.serialize_field("weight", &self.weight)?;
        fields.serialize_field("ramp", &self.ramp)?;
        fields.serialize_field("zone", &self.zone)?;
        fields.serialize_field("state", &self.state)?;
        fields.serialize_field("protocol", &self.protocol)?;
        fields.serialize_field("tls", &self.tls)?;
        self.kind.iter().try_for_each(|it| fields.serialize_field("kind", it))?;
        self.down.iter().try_for_each(|it| fields.serialize_field("down", it))?;
        self.role.iter().try_for_each(|it| fields.serialize_field("role", it))?;
        self.lag_ms.iter().try_for_each(|it| fields.serialize_field("lag_ms", it))?;
        finishing.iter().try_for_each(|it| fields.serialize_field("finishing", it))?;
        self.program.iter().try_for_each(|it| fields.serialize_field("program", it))?;
        self.traffic.iter().try_for_each(|it| fields.serialize_field("traffic", it))?;
        self.work_rate().iter().try_for_each(|it| fields.serialize_field("work", it))?;
        self.work.iter().try_for_each(|it| fields.serialize_field("work_unit", &it.unit))?;
        self.keys.iter().try_for_each(|it| fields.serialize_field("keys", it))?;
        self.admin.iter().try_for_each(|it| fields.serialize_field("admin", it))?;
        self.loopback_host.iter().try_for_each(|it| fields.serialize_field("loopback_host", it))?;
        fields.end()
    }
}
