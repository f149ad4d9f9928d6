//! What a predecessor and a successor say to each other, and what `zklb connections` asks.
//!
//! Every later release must read this. A field may be added with a default, and none may be renamed; anything else
//! takes a new [`VERSION`].

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use zklb_server::extension::{Identity, ServerHandle};

use crate::agent::name::RoleName;
use crate::relay::history::LiveConnection;
use crate::relay::saved::SavedStream;

pub(in crate::agent) const VERSION: u32 = 1;

/// A `role` is an index into the offer's roles.
#[derive(Debug, Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(in crate::agent) enum Message {
    /// From the successor, with the latest version that it reads.
    TakeOver {
        version: u32,
    },
    /// In place of an offer.
    Refused {
        reason: String,
    },
    /// With one listening socket for each of `uses`.
    Sockets {
        uses: Vec<SocketUse>,
    },
    Offer {
        version: u32,
        pid: u32,
        roles: Vec<OfferedRole>,
    },
    /// The successor is prepared to take the place of these roles. The others will drain.
    Ready {
        roles: Vec<usize>,
    },
    /// With two sockets for each stream, the client's first, and all backlogs in the same order.
    Streams {
        role: usize,
        streams: Vec<SavedStream>,
    },
    /// No more streams come before the commit.
    End,
    /// The successor has them all.
    Holding,
    /// It has taken over. `remaining` has each ready role, with the connections that the predecessor still has.
    Commit {
        remaining: Vec<(usize, u32)>,
    },
    /// The same, whenever it has changed.
    Remaining {
        remaining: Vec<(usize, u32)>,
    },
    /// The successor has replaced the role's record, if there is one.
    Registered {
        role: usize,
    },
    /// The successor's role is stopping, and so must what is left of the predecessor's.
    Stopping {
        role: usize,
    },

    /// From an operator, in place of a request to take over.
    ListConnections,
    /// The same, to reset a client's streams in one service or in any.
    CloseConnection {
        client: SocketAddr,
        service: Option<String>,
    },
    /// Some of the streams that were listed or closed. [`Self::End`] follows the last.
    Connections {
        connections: Vec<LiveConnection>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::agent) enum SocketUse {
    Control,
    Admin,
    /// It is the service manager's.
    Activated,
    Role(usize),
    /// Of that role.
    AgentCheck(usize),
}

#[derive(Debug, Deserialize, Serialize)]
pub(in crate::agent) struct OfferedRole {
    #[serde(flatten)]
    pub(in crate::agent) name: RoleName,
    /// About how many streams are going to come.
    pub(in crate::agent) connections: u32,
    /// An active/standby server passes on nothing but its port.
    pub(in crate::agent) ha: bool,
    pub(in crate::agent) server: Option<OfferedServer>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(in crate::agent) struct OfferedServer {
    id: String,
    age_ms: u64,
    /// Whether its program passes the health check.
    pub(in crate::agent) up: bool,
    /// Its estimate of the connections that HAProxy does not see, on which the agent-check's weight rests.
    #[serde(default)]
    pub(in crate::agent) unseen: u32,
}

impl OfferedServer {
    pub(in crate::agent) fn new(server: &ServerHandle, unseen: u32) -> Self {
        let Identity { id, age } = server.identity();
        Self { id, age_ms: age.as_millis() as u64, up: !server.status().is_down, unseen }
    }

    pub(in crate::agent) fn identity(&self) -> Identity {
        Identity { id: self.id.clone(), age: Duration::from_millis(self.age_ms) }
    }
}
