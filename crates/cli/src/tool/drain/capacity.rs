//! Whether a service can spare a server. There is no I/O here.

use zklb_registry::{Entry, Protocol, Record, State};

/// What would become of a server's clients if it were drained.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Spare {
    Enough,
    /// The other servers have room for only so many of its connections.
    Room(u64),
    /// No other server that is up could take its clients.
    None,
}

/// A server that takes no clients as it is can always be spared.
pub(crate) fn without(server: &Entry, listed: &[Entry]) -> Spare {
    match room_elsewhere(server, listed) {
        _ if server.record.state != State::Up => Spare::Enough,
        None => Spare::None,
        Some(room) if room < u64::from(server.record.connections) => Spare::Room(room),
        Some(_) => Spare::Enough,
    }
}

/// How many connections the servers that could take this one's clients have room for. `None` if there are none.
pub(crate) fn room_elsewhere(Entry { id, record, .. }: &Entry, listed: &[Entry]) -> Option<u64> {
    let is_framed = |record: &Record| record.protocol == Protocol::Framed;
    let takes_over = |other: &&Entry| {
        other.id != *id
            && other.record.state == State::Up
            && is_framed(&other.record) == is_framed(record)
            && other.record.tls == record.tls
            && !record.replication.as_ref().is_some_and(|it| it.is_primary())
            && !other.record.replication.as_ref().is_some_and(|it| it.is_lagging)
            && (other.record.loopback.is_none() || other.record.loopback == record.loopback)
    };
    let room = |Entry { record, .. }: &Entry| {
        u64::from(record.cap_on_load().unwrap_or(u32::MAX).saturating_sub(record.connections))
    };
    listed.iter().filter(takes_over).map(room).reduce(|a, b| a + b)
}
