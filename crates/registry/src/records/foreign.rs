//! The records of registries other than Curator's. Each is known by its fields, whatever its znode is called.

use std::num::NonZeroU32;

use serde_json::Value;
use zklb_net::Address;

use crate::records::record::{Protocol, Record, RecordError, State};

/// The plain server that `json` describes.
pub(super) fn decode(json: &Value) -> Result<Record, RecordError> {
    match json {
        _ if json["serviceEndpoint"].is_object() => serverset_member(json),
        _ if json["endpoints"].is_array() => kafka_broker(json),
        _ if json["host"].is_string() => nerve_service(json),
        _ => Err(RecordError::NoHost),
    }
}

/// Reads a serverset member of Finagle or Aurora. Their own clients use no member that is not `ALIVE`.
fn serverset_member(json: &Value) -> Result<Record, RecordError> {
    let record = Record::new(host_and_port(&json["serviceEndpoint"])?, Protocol::Tcp);
    let state = if json["status"] == "ALIVE" { State::Up } else { State::Draining };
    Ok(Record { state, ..record })
}

/// Reads a Kafka broker. `host` and `port` are those of its first `PLAINTEXT` listener, or null and -1 if it has none.
///
/// An `SSL` endpoint is not marked as TLS. A Kafka client goes on to dial the brokers itself, so it has to speak
/// TLS itself, and a relay must pass that through.
fn kafka_broker(json: &Value) -> Result<Record, RecordError> {
    let endpoint = |endpoint: &Value| endpoint.as_str()?.split_once("://")?.1.parse().ok();
    let first = || json["endpoints"].as_array()?.iter().find_map(endpoint);
    let address = host_and_port(json).or_else(|error| first().ok_or(error))?;
    let zone = json["rack"].as_str().filter(|rack| !rack.is_empty()).map(String::from);
    Ok(Record { zone, ..Record::new(address, Protocol::Tcp) })
}

/// Reads a service of Nerve. As in HAProxy, a weight of 0 means no connections. Kafka's oldest records have this form
/// too.
fn nerve_service(json: &Value) -> Result<Record, RecordError> {
    let record = Record::new(host_and_port(json)?, Protocol::Tcp);
    let weight = number(&json["weight"]).unwrap_or(1.0).ceil() as u32;
    Ok(match NonZeroU32::new(weight) {
        Some(weight) => Record { weight, ..record },
        None => Record { state: State::Draining, ..record },
    })
}

fn host_and_port(json: &Value) -> Result<Address, RecordError> {
    let host = json["host"].as_str().ok_or(RecordError::NoHost)?;
    Ok(Address::new(host.parse()?, port(&json["port"])?))
}

pub(super) fn port(json: &Value) -> Result<u16, RecordError> {
    let port = number(json)
        .filter(|port| port.fract() == 0.0)
        .and_then(|port| (port as i64).try_into().ok());
    port.filter(|port| *port > 0).ok_or(RecordError::NoPort)
}

/// Reads a number that may be in quotes, since Nerve copies numbers from its configuration as they are.
fn number(json: &Value) -> Option<f64> {
    json.as_f64().or_else(|| json.as_str()?.trim().parse().ok())
}
