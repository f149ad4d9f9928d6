//! What an observer publishes of a database, and which of a service's servers is the primary.

use std::ops::Not;

use serde::{Deserialize, Serialize};
use zklb_protocols::{Position, Role};

use crate::records::record::{Record, State};

/// A database's role and progress, at its latest check.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Replication {
    /// Its role, its history and its offset in that.
    #[serde(flatten)]
    pub position: Position,
    /// For how long a replica has lacked a write that the primary has published, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lag_ms: Option<u64>,
    /// Whether a replica is too far behind to be read from.
    #[serde(default, rename = "lagging", skip_serializing_if = "Not::not")]
    pub is_lagging: bool,
    /// The latest [check](crate::PauseOrder::check) that a pause had asked for before this one began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checked_after: Option<u64>,
}

impl Replication {
    /// Whether it takes writes.
    pub fn is_primary(&self) -> bool {
        self.position.role == Role::Primary
    }

    /// Whether connections could move from a server to a `peer` for balance. A client that reads from replicas has no
    /// use for a primary while there are any.
    pub fn can_share(own: Option<&Self>, peer: Option<&Self>) -> bool {
        peer.is_none_or(|peer| {
            !peer.is_lagging && (!peer.is_primary() || own.is_none_or(Self::is_primary))
        })
    }
}

/// Which server of a service is to get the writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Leadership<'a> {
    /// This one, which may be draining.
    Primary(&'a Record),
    /// No server that runs claims to be the primary.
    Vacant,
    /// These claim it, and either nothing tells which is the later, or one that is gone has come after them.
    Disputed(Vec<&'a Record>),
}

impl<'a> Leadership<'a> {
    /// Decides among `records`. A claim is void once a later one has been made, be that of a primary which is down, or
    /// the `remembered` one of a primary which is no longer listed.
    pub fn among(
        records: impl IntoIterator<Item = &'a Record>,
        remembered: Option<&Position>,
    ) -> Self {
        let claim = |record: &'a Record| {
            Some((record, &record.replication.as_ref().filter(|it| it.is_primary())?.position))
        };
        let claims = Vec::from_iter(records.into_iter().filter_map(claim));
        let is_void = |position: &Position| {
            claims
                .iter()
                .map(|(_, it)| *it)
                .chain(remembered)
                .any(|other| other.supersedes(position))
        };
        let running = claims.iter().filter(|(record, _)| record.state != State::Down);
        let valid = Vec::from_iter(running.clone().filter(|(_, position)| !is_void(position)));
        match valid[..] {
            [(record, _)] => Self::Primary(record),
            _ if running.clone().next().is_none() => Self::Vacant,
            _ => Self::Disputed(running.map(|(record, _)| *record).collect()),
        }
    }

    /// The primary, if there is one.
    pub fn primary(&self) -> Option<&'a Record> {
        if let Self::Primary(record) = self { Some(record) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use zklb_protocols::History;

    use super::*;
    use crate::Protocol;

    fn primary(port: u16, timeline: u32, state: State) -> Record {
        let history = History::Postgres { system: "7".into(), timeline };
        let position = Position { role: Role::Primary, history, offset: 0, branched_at: None };
        let replication =
            Replication { position, lag_ms: None, is_lagging: false, checked_after: None };
        let address = format!("10.0.0.1:{port}").parse().unwrap();
        Record { state, replication: Some(replication), ..Record::new(address, Protocol::Tcp) }
    }

    #[test]
    fn the_later_of_two_primaries_leads_and_of_two_equal_ones_neither() {
        let [old, new, rival] =
            [(1, 1), (2, 2), (3, 2)].map(|(port, it)| primary(port, it, State::Up));
        assert_eq!(Leadership::among([&old, &new], None), Leadership::Primary(&new));
        assert_eq!(
            Leadership::among([&new, &rival], None),
            Leadership::Disputed(vec![&new, &rival])
        );
    }

    #[test]
    fn a_deposed_primary_does_not_lead_again_while_its_successor_is_down_or_remembered() {
        let old = primary(1, 1, State::Up);
        let new = primary(2, 2, State::Down);
        assert_eq!(Leadership::among([&new], None), Leadership::Vacant);
        assert_eq!(Leadership::among([&old, &new], None), Leadership::Disputed(vec![&old]));
        let remembered = new.replication.as_ref().map(|it| &it.position);
        assert_eq!(Leadership::among([&old], remembered), Leadership::Disputed(vec![&old]));
    }
}
