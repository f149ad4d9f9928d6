//! What a predecessor and a successor say to each other, and what `zklb connections` asks.
//!
//! Readers ignore keys that they do not know, so a field with a default may be added within a version. Any other
//! change, such as a rename, takes a new [`VERSION`]. A release reads every earlier version, and gives up on a later
//! one before anything has changed.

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
    /// The successor asks to take over. `version` is the latest that it reads.
    TakeOver { version: u32 },
    /// The predecessor's answer to a request that it does not understand.
    Refused { reason: String },
    /// The predecessor's listening sockets. The message carries one descriptor for each of `uses`.
    Sockets { uses: Vec<SocketUse> },
    /// The predecessor's roles. `version` is the one that it writes.
    Offer { version: u32, pid: u32, roles: Vec<OfferedRole> },
    /// The successor is prepared to take the place of these roles. The others will drain.
    Ready { roles: Vec<usize> },
    /// Suspended streams of a role. The message carries two sockets for each, the client's first, and its payload is
    /// their backlogs in the same order.
    Streams { role: usize, streams: Vec<SavedStream> },
    /// No more streams come before the commit.
    End,
    /// The successor has received all the streams.
    Holding,
    /// The predecessor has let go, and the successor takes over. `remaining` pairs each ready role with the connections
    /// that the predecessor still has.
    Commit { remaining: Vec<(usize, u32)> },
    /// The connections that the predecessor still has, sent whenever that changes.
    Remaining { remaining: Vec<(usize, u32)> },
    /// The successor has replaced the role's record, if there is one.
    Registered { role: usize },
    /// The successor's role is stopping, and so must what is left of the predecessor's.
    Stopping { role: usize },

    /// An operator asks for the open streams. This comes in place of a request to take over.
    ListConnections,
    /// An operator asks to reset a client's streams, in one service or in all.
    CloseConnection { client: SocketAddr, service: Option<String> },
    /// Some of the streams that were listed or closed. [`Self::End`] follows the last.
    Connections { connections: Vec<LiveConnection> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::agent) enum SocketUse {
    Control,
    Admin,
    /// The socket belongs to the service manager.
    Activated,
    /// The port of the role with this index.
    Role(usize),
    /// The agent-check port of the role with this index.
    AgentCheck(usize),
}

#[derive(Debug, Deserialize, Serialize)]
pub(in crate::agent) struct OfferedRole {
    #[serde(flatten)]
    pub(in crate::agent) name: RoleName,
    /// About how many streams are going to come.
    pub(in crate::agent) connections: u32,
    /// Whether the role is an active/standby server, which passes on nothing but its port.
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
