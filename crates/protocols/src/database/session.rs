//! What a [`Database`](super::Database) needs of one protocol.

use serde::{Deserialize, Serialize};

use super::{Pin, postgres, redis};
use crate::{History, Peer, Position, Requests};

/// The part of a session that shows in its bytes.
pub(super) trait Session {
    /// Reads the client's `bytes` up to the first that it [stops before](Self::stops_before), and returns how many it
    /// has read. Those go to the server as they are.
    fn read_requests(&mut self, bytes: &[u8], holds: bool) -> usize;

    /// Whether the client's `next` byte is to wait. `holds` is set while the session should come to rest.
    fn stops_before(&self, next: u8, holds: bool) -> bool;

    /// Reads the server's `bytes`, and gives `send` what the client is to get.
    fn read_responses(&mut self, bytes: &[u8], has_snapshot: bool, send: &mut dyn FnMut(&[u8]));

    /// How many of the next bytes from `source` would pass without a look at them. The last of a message is never
    /// among them, so that its end is seen.
    fn opaque_length(&self, source: Peer) -> usize;

    /// Takes in that so many opaque bytes have passed.
    fn skip(&mut self, _source: Peer, _length: usize) {}

    /// Whether no request is unanswered and no transaction is open.
    fn is_at_rest(&self) -> bool;

    fn is_followed(&self) -> bool;

    /// Whether the server is working on a request.
    fn keeps_server_busy(&self) -> bool {
        false
    }

    /// Its count of the requests that have been answered.
    fn answered(&mut self) -> Option<&mut Requests> {
        None
    }

    /// Whether it keeps bytes of the server's from the client.
    fn withholds(&self) -> bool {
        false
    }

    fn pin(&self) -> Option<Pin>;

    /// Whether the session could be made again, now that its connection to the server has ended.
    fn can_outlast_server(&self, has_snapshot: bool) -> bool;

    /// What the server has said last and the client has not had, or else the protocol's own error for a shutdown.
    fn goodbye(&mut self) -> Vec<u8>;

    /// Whether the server has refused requests without running them, so that they wait for another server.
    fn is_refused(&self) -> bool {
        false
    }

    /// Whether all that is unanswered is a command that waits for other clients.
    fn is_blocked(&self) -> bool {
        false
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum AnySession {
    Postgres(Box<postgres::Session>),
    Redis(Box<redis::Session>),
    Opaque(Pin),
}

impl AnySession {
    pub(super) fn get(&self) -> &dyn Session {
        match self {
            Self::Postgres(session) => &**session,
            Self::Redis(session) => &**session,
            Self::Opaque(pin) => pin,
        }
    }

    pub(super) fn get_mut(&mut self) -> &mut dyn Session {
        match self {
            Self::Postgres(session) => &mut **session,
            Self::Redis(session) => &mut **session,
            Self::Opaque(pin) => pin,
        }
    }
}

/// A session of which nothing is known but why that is so.
impl Session for Pin {
    fn read_requests(&mut self, bytes: &[u8], _: bool) -> usize {
        bytes.len()
    }

    fn stops_before(&self, _: u8, _: bool) -> bool {
        false
    }

    fn read_responses(&mut self, bytes: &[u8], _: bool, send: &mut dyn FnMut(&[u8])) {
        send(bytes);
    }

    fn opaque_length(&self, _: Peer) -> usize {
        usize::MAX
    }

    fn is_at_rest(&self) -> bool {
        false
    }

    fn is_followed(&self) -> bool {
        false
    }

    fn pin(&self) -> Option<Pin> {
        Some(self.clone())
    }

    fn can_outlast_server(&self, _: bool) -> bool {
        false
    }

    fn goodbye(&mut self) -> Vec<u8> {
        Vec::new()
    }
}

/// The part of a session that only its server can tell.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Snapshot {
    pub(super) server: Sighting,
    /// Redis has no state that its bytes do not show.
    pub(super) postgres: Option<Box<postgres::State>>,
}

/// A server at one moment.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Sighting {
    pub(super) position: Position,
    /// Differs after a restart.
    pub(super) incarnation: u64,
}

impl Sighting {
    /// Whether the server has neither restarted, nor changed its role or its history, since `self`.
    pub(super) fn is_same_as(&self, later: &Self) -> bool {
        let has_same_history = match self.position.history {
            // A replica learns of a new timeline at no particular moment.
            History::Postgres { .. } => true,
            History::Redis { .. } => self.position.history == later.position.history,
        };
        self.incarnation == later.incarnation
            && self.position.role == later.position.role
            && has_same_history
    }
}
