//! What one server says about itself, and its bytes in a znode.

use std::num::{NonZeroU16, NonZeroU32};
use std::ops::Not;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use zklb_balance::Count;
use zklb_net::{Address, ParseError, sys};

use crate::records::foreign;
use crate::records::loopback::Loopback;
use crate::records::outage::Outage;
use crate::records::replication::Replication;
use crate::records::shed::Shed;
use crate::records::work::WorkFigure;
use crate::settings::value::MAX_WEIGHT;
use crate::text::loggable;

/// The start of the class of a payload that Spring Cloud Zookeeper writes.
pub(crate) const SPRING: &str = "org.springframework.cloud.";
/// No Linux process can open this many files.
const TOO_MANY_CONNECTIONS: u32 = 1 << 30;
/// As a time, this is the year 2255. A later revision is refused, since no true count could ever replace it.
const TOO_LATE_A_REVISION: u64 = 1 << 53;

/// One server, as it is published.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Where clients dial it.
    pub address: Address,
    /// Which host the address belongs to, if it is a loopback address and its writer says so.
    pub loopback: Option<Loopback>,
    /// What it speaks.
    pub protocol: Protocol,
    /// Whether it takes only TLS.
    pub tls: bool,
    /// How many connections it counts as load: its sessions, seats or streams.
    pub connections: u32,
    /// Grows with every change of `connections`, `weight` or `ramp`. Zero when the server does not say.
    /// That of a [`Protocol::Tcp`] server is the time of the count by its own clock, in microseconds.
    pub revision: u64,
    /// The most connections that it takes.
    pub max_connections: Option<u32>,
    /// Its capacity relative to its peers.
    pub weight: NonZeroU32,
    /// The percentage of its weight that counts, from 1 to 100. It is lower during a slow start.
    pub ramp: u8,
    /// Where it runs.
    pub zone: Option<String>,
    /// Whether it takes new sessions.
    pub state: State,
    /// Why its program is down. It is set only in the state [`State::Down`].
    pub down: Option<Outage>,
    /// Set while it still admits clients after it has turned unready, until their balancer has noticed.
    pub admitting: bool,
    /// The number of the latest check that its drain order has asked for, once its program has passed that.
    pub checked: Option<u64>,
    /// Whether an observer writes the record for a program.
    pub observed: bool,
    /// Set if it drains only because its observer is stopping. The program may well go on, and is better than none.
    pub last_resort: bool,
    /// Those of its streams that have just been asked to leave. Their clients may have new ones elsewhere already.
    pub leaving: u32,
    /// The connections that are no load, though something still runs on them: those in `leaving`, and those that are
    /// out of `connections` already, such as a session that has moved and left a slow call behind.
    pub finishing: u32,
    /// An observer's request that listeners move some or all of its connections.
    pub shed: Option<Shed>,
    /// The role and the progress of a database. One that is down keeps the last that was seen.
    pub replication: Option<Replication>,
    /// The program behind a forwarder, at the address that the forwarder dials.
    pub program: Option<Address>,
    /// The bytes a second that have lately passed it in both directions, roughly, if it measures them.
    pub traffic: Option<u64>,
    /// Its work, if it is balanced by that.
    pub work: Option<WorkFigure>,
    /// How many keys it owns, if it serves keys.
    pub keys: Option<u32>,
    /// Where others can reach its admin port.
    pub admin: Option<Address>,
}

/// What a server speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Protocol {
    /// Framed sessions.
    #[serde(rename = "zklb/1")]
    Framed,
    /// A hello, and then the raw bytes of the program that it stands in front of.
    #[serde(rename = "zklb-stream/1")]
    Stream,
    /// Its own protocol, with no hello.
    #[default]
    #[serde(rename = "tcp")]
    Tcp,
    /// Something that this release does not know.
    #[serde(other, rename = "unknown")]
    Unknown,
}

/// Whether a server takes new sessions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// The server takes new sessions.
    #[default]
    Up,
    /// The server's program fails its health check.
    Down,
    /// The server takes no new sessions. Any state that this release does not know reads as this one.
    #[serde(other)]
    Draining,
}

impl State {
    /// Whether a server in this state drains, even if its program is `down` as well.
    pub fn is_draining(self, down: Option<&Outage>) -> bool {
        self == Self::Draining || down.is_some_and(|down| down.draining)
    }
}

/// Why a znode's data is not a record.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RecordError {
    /// There is no data.
    #[error("it is empty")]
    Empty,
    /// There is more data than a reader takes.
    #[error("its {size} bytes are over the limit of {limit}")]
    TooLarge {
        /// The data's size.
        size: usize,
        /// The reader's limit.
        limit: usize,
    },
    /// It starts as JSON, but is not a service instance.
    #[error("{}", loggable(&.0.to_string()))]
    Json(#[from] serde_json::Error),
    /// It has none of the fields in which a known registry names a host.
    #[error("it names no host in a form that zklb knows")]
    NoHost,
    /// It has no port that can be dialled.
    #[error("it has no port from 1 to 65535")]
    NoPort,
    /// Its address is not one.
    #[error(transparent)]
    Address(#[from] ParseError),
    /// Its address is `0.0.0.0` or `::`.
    #[error("its address is a wildcard, which cannot be dialled")]
    Wildcard,
    /// A number is larger than any server's can be.
    #[error("its {0} is too large to be true")]
    Absurd(&'static str),
}

/// The part of Curator's `ServiceInstance` that we read.
#[derive(Deserialize)]
struct Instance {
    address: String,
    port: Option<NonZeroU16>,
    #[serde(default, rename = "sslPort")]
    ssl_port: Value,
    enabled: Option<bool>,
    #[serde(default)]
    payload: Value,
    zklb: Option<Ours>,
}

/// zklb's own object in a `ServiceInstance`. It stands beside `payload`, because any payload breaks some Curator
/// readers.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Ours {
    protocol: Protocol,
    #[serde(skip_serializing_if = "Not::not")]
    tls: bool,
    connections: u32,
    revision: u64,
    max_connections: Option<u32>,
    weight: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ramp: Option<u8>,
    zone: Option<String>,
    state: State,
    /// It is parsed apart, as `shed` is.
    #[serde(skip_serializing_if = "Value::is_null")]
    down: Value,
    #[serde(skip_serializing_if = "Not::not")]
    admitting: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    checked: Option<u64>,
    #[serde(skip_serializing_if = "Not::not")]
    observed: bool,
    #[serde(skip_serializing_if = "Not::not")]
    last_resort: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    leaving: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finishing: Option<NonZeroU32>,
    /// It is parsed apart, so that a request which this release does not understand costs no more than the request.
    #[serde(skip_serializing_if = "Value::is_null")]
    shed: Value,
    /// It is parsed apart, as `shed` is.
    #[serde(skip_serializing_if = "Value::is_null")]
    replication: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    program: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    traffic: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    keys: Option<u32>,
    /// It is parsed apart, as `shed` is.
    #[serde(skip_serializing_if = "Value::is_null")]
    work: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    admin: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    loopback: Option<Loopback>,
}

impl Record {
    /// Its connections and its weight, from which its load follows.
    pub fn count(&self) -> Count {
        let Self { connections, weight, ramp, revision, .. } = *self;
        Count { connections, weight, ramp, revision }
    }

    /// How many connections to add to its count, so that the count stands for its work.
    pub fn surplus(&self) -> i32 {
        self.work.map_or(0, |work| work.surplus)
    }

    /// Its count with the surplus added.
    pub fn count_by_work(&self) -> Count {
        Count {
            connections: self.connections.saturating_add_signed(self.surplus()),
            ..self.count()
        }
    }

    /// The connections on which anything still runs, whether or not they are load. A drain is complete at zero.
    pub fn unfinished(&self) -> u32 {
        self.connections.saturating_add(self.finishing.saturating_sub(self.leaving))
    }

    /// Whether it has been ordered to drain or is stopping, be its program up or down.
    pub fn is_draining(&self) -> bool {
        self.state.is_draining(self.down.as_ref())
    }

    /// The most that `connections` may reach. Streams that are finishing are out of that count, but still take up room
    /// under the cap.
    pub fn cap_on_load(&self) -> Option<u32> {
        let uncounted = match self.protocol {
            Protocol::Framed => 0,
            _ => self.unfinished() - self.connections,
        };
        self.max_connections.map(|cap| cap.saturating_sub(uncounted))
    }

    /// Whether its writer counts connections. Other registries do not.
    pub fn is_counted(&self) -> bool {
        self.revision > 0 || self.connections > 0
    }

    /// Whether `other` says the same, but for how loaded the server is.
    pub(crate) fn differs_only_in_load(&self, other: &Self) -> bool {
        let Self { connections, leaving, finishing, ramp, revision, traffic, work, keys, .. } =
            *other;
        let replication = other.replication.clone();
        self.standing() == other.standing()
            && self.work.is_some() == work.is_some()
            && self.keys.is_some() == keys.is_some()
            && *other
                == Self {
                    connections,
                    leaving,
                    finishing,
                    ramp,
                    revision,
                    traffic,
                    keys,
                    work,
                    replication,
                    ..self.clone()
                }
    }

    /// The part of a database's `replication` that listeners must hear of at once.
    pub(crate) fn standing(&self) -> Option<impl PartialEq> {
        self.replication
            .as_ref()
            .map(|it| (it.position.role, &it.position.history, it.is_lagging, it.checked_after))
    }

    /// A server that is up, empty and of weight 1.
    pub fn new(address: Address, protocol: Protocol) -> Self {
        Self::from_parts(address, Ours { protocol, ..Ours::default() })
    }

    /// The revision of a count that is taken now.
    pub fn revision_now() -> u64 {
        sys::steady_unix_time().as_micros() as u64
    }

    fn from_parts(address: Address, ours: Ours) -> Self {
        let Ours {
            protocol,
            tls,
            connections,
            revision,
            max_connections,
            weight,
            ramp,
            zone,
            state,
            down,
            admitting,
            checked,
            observed,
            last_resort,
            leaving,
            finishing,
            shed,
            replication,
            program,
            traffic,
            keys,
            work,
            admin,
            loopback,
        } = ours;
        let weight = weight.unwrap_or(NonZeroU32::MIN);
        let ramp = ramp.unwrap_or(100).clamp(1, 100);
        Self {
            loopback: loopback.filter(|_| address.host().is_loopback()),
            address,
            protocol,
            tls,
            connections,
            revision,
            max_connections,
            weight,
            ramp,
            zone,
            state,
            down: (state == State::Down).then(|| Outage::deserialize(down).unwrap_or_default()),
            admitting,
            checked,
            observed,
            last_resort,
            leaving: leaving.map_or(0, NonZeroU32::get),
            finishing: finishing.map_or(0, NonZeroU32::get),
            shed: Option::deserialize(shed).unwrap_or_default(),
            replication: Option::deserialize(replication).unwrap_or_default(),
            program: program.and_then(|program| program.parse().ok()),
            traffic,
            keys,
            work: Option::deserialize(work).unwrap_or_default(),
            admin: admin
                .and_then(|it| it.parse().ok())
                .filter(|it: &Address| !it.host().is_wildcard()),
        }
    }

    /// Reads our records, Curator's, those of Finagle, Aurora, Nerve and Kafka, and bare `host:port` text.
    pub fn decode(data: &[u8], limit: usize) -> Result<Self, RecordError> {
        if data.len() > limit {
            return Err(RecordError::TooLarge { size: data.len(), limit });
        }
        let record = match String::from_utf8_lossy(data).trim_start_matches('\u{feff}').trim() {
            "" => return Err(RecordError::Empty),
            json if json.starts_with('{') => Self::from_json(json)?,
            text => Self::new(text.parse()?, Protocol::Tcp),
        };
        match record {
            _ if record.address.host().is_wildcard() => Err(RecordError::Wildcard),
            Self { connections: TOO_MANY_CONNECTIONS.., .. } => Err(RecordError::Absurd("count")),
            Self { revision: TOO_LATE_A_REVISION.., .. } => Err(RecordError::Absurd("revision")),
            Self { weight, .. } if weight > MAX_WEIGHT => Err(RecordError::Absurd("weight")),
            _ => Ok(record),
        }
    }

    fn from_json(text: &str) -> Result<Self, RecordError> {
        // Ours are read far the most often, so they are tried first.
        match serde_json::from_str(text) {
            Ok(instance) => Self::from_instance(instance),
            Err(error) => match serde_json::from_str::<Value>(text)? {
                json if json["address"].is_null() => foreign::decode(&json),
                _ => Err(error.into()),
            },
        }
    }

    fn from_instance(instance: Instance) -> Result<Self, RecordError> {
        // Spring's own clients use the port for TLS whenever there is one.
        let is_spring =
            instance.payload["@class"].as_str().is_some_and(|it| it.starts_with(SPRING));
        let plain_port = instance.port.filter(|_| !is_spring || instance.ssl_port.is_null());
        let port = plain_port.map_or_else(|| foreign::port(&instance.ssl_port), |it| Ok(it.get()));
        let address = Address::new(instance.address.parse()?, port?);
        let mut record = Self::from_parts(address, instance.zklb.unwrap_or_default());
        record.tls |= plain_port.is_none();
        // Spring Cloud Zookeeper leaves `enabled` alone and keeps its own status, which is up if it is blank.
        let spring = instance.payload["metadata"]["instance_status"].as_str().unwrap_or_default();
        let is_up = spring.trim().is_empty() || spring.eq_ignore_ascii_case("up");
        if record.state == State::Up && (instance.enabled == Some(false) || !is_up) {
            record.state = State::Draining;
        }
        record.last_resort &= record.state == State::Draining;
        Ok(record)
    }

    /// The data of the znode `id` of `service`, in Curator's form.
    pub fn encode(&self, service: &str, id: &str, registered_ms: u64) -> Vec<u8> {
        let part = |value, variable| json!({ "value": value, "variable": variable });
        let instance = json!({
            "name": service,
            "id": id,
            "address": self.address.host().as_str(),
            "port": self.address.port(),
            "sslPort": self.tls.then_some(self.address.port()),
            "payload": null,
            "registrationTimeUTC": registered_ms,
            "serviceType": "DYNAMIC",
            "enabled": self.state == State::Up,
            "uriSpec": { "parts": [
                part("scheme", true), part("://", false), part("address", true),
                part(":", false), part("port", true),
            ] },
            "zklb": Ours {
                protocol: self.protocol,
                tls: self.tls,
                connections: self.connections,
                revision: self.revision,
                max_connections: self.max_connections,
                weight: Some(self.weight),
                ramp: Some(self.ramp).filter(|ramp| *ramp < 100),
                zone: self.zone.clone(),
                state: self.state,
                down: json!(self.down),
                admitting: self.admitting,
                checked: self.checked,
                observed: self.observed,
                last_resort: self.last_resort,
                leaving: NonZeroU32::new(self.leaving),
                finishing: NonZeroU32::new(self.finishing),
                shed: json!(self.shed),
                replication: json!(self.replication),
                program: self.program.as_ref().map(Address::to_string),
                traffic: self.traffic,
                keys: self.keys,
                work: json!(self.work),
                admin: self.admin.as_ref().map(Address::to_string),
                loopback: self.loopback.clone(),
            },
        });
        instance.to_string().into_bytes()
    }
}

#[cfg(test)]
mod tests;
