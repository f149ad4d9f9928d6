//! What a predecessor and a successor say to each other, and what `zklb connections` asks.
//!
//! Readers ignore keys that they do not know, so a field with a default may be added within a version. Any other
//! change, such as a rename, takes a new [`VERSION`]. A release reads every earlier version, and gives up on a later
//! one before anything has changed.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use zklb_balance::Recollection;
use zklb_registry::Address;
use zklb_server::extension::{Identity, ServerHandle};

use crate::agent::name::RoleName;
use crate::health::checker::HealthHistory;
use crate::relay::history::LiveConnection;
use crate::relay::saved::SavedStream;

pub(in crate::agent) const VERSION: u32 = 1;

/// A `role` is an index into the offer's roles.
#[derive(Debug, Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(in crate::agent) enum Message {
    /// The successor asks to take over. `version` is the latest that it reads.
    TakeOver {
        version: u32,
        /// Whether it reads [`Self::Link`].
        #[serde(default)]
        takes_links: bool,
        /// Whether it takes most streams after the commit, answers each batch with [`Self::Holding`], and reads
        /// [`Self::End`] after the last.
        #[serde(default)]
        in_batches: bool,
    },
    /// The predecessor's answer to a request that it does not understand.
    Refused { reason: String },
    /// The predecessor's listening sockets. The message carries one descriptor for each of `uses`.
    Sockets { uses: Vec<SocketUse> },
    /// The predecessor's roles. `version` is the one that it writes.
    Offer {
        version: u32,
        pid: u32,
        roles: Vec<OfferedRole>,
        /// Whether it reads [`Self::Close`].
        #[serde(default)]
        takes_close: bool,
    },
    /// The successor is prepared to take the place of these roles. The others will drain.
    Ready { roles: Vec<usize> },
    /// Suspended streams of a role. The message carries two sockets for each, the client's first, and its payload is
    /// their backlogs in the same order.
    Streams { role: usize, streams: Vec<SavedStream> },
    /// No more streams come before the commit, or after it no more that were open then.
    End,
    /// The successor has received all the streams so far.
    Holding,
    /// The predecessor has let go, and the successor takes over. `remaining` pairs each ready role with the connections
    /// that the predecessor still has.
    Commit {
        remaining: Vec<(usize, u32)>,
        /// Whether the rest of the streams follow in batches.
        #[serde(default)]
        in_batches: bool,
    },
    /// The connections that the predecessor still has, sent whenever that changes.
    Remaining {
        remaining: Vec<(usize, u32)>,
        /// How many of each role's are no load.
        #[serde(default)]
        finishing: Vec<(usize, u32)>,
    },
    /// The message carries the channel to an earlier process. The connections of `roles` are that process's, and no
    /// longer among those that the predecessor has.
    Link {
        roles: Vec<LinkedRole>,
        takes_close: bool,
        #[serde(default)]
        in_batches: bool,
    },
    /// The successor has replaced the role's record, if there is one.
    Registered { role: usize },
    /// The successor's role is stopping, and so must what is left of the predecessor's.
    Stopping { role: usize },
    /// The program of the successor's role is down, and the streams to it are to be reset.
    Close { role: usize },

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
    /// Its connections, with those that earlier processes still hold.
    pub(in crate::agent) connections: u32,
    /// How many of them those processes hold, and so are not going to come.
    #[serde(default)]
    pub(in crate::agent) left_behind: u32,
    /// Whether the role is an active/standby server, which passes on nothing but its port.
    pub(in crate::agent) ha: bool,
    pub(in crate::agent) server: Option<OfferedServer>,
    #[serde(default)]
    pub(in crate::agent) listener: Option<OfferedListener>,
}

/// A role that an earlier process still has connections of.
#[derive(Debug, Deserialize, Serialize)]
pub(in crate::agent) struct LinkedRole {
    /// Its index in the predecessor's offer.
    pub(super) role: usize,
    /// Its index in the earlier process's offer.
    pub(super) earlier: usize,
    pub(super) connections: u32,
    pub(super) finishing: u32,
}

/// What a listener knows that ZooKeeper cannot tell its successor.
#[derive(Debug, Deserialize, Serialize)]
pub(in crate::agent) struct OfferedListener {
    /// The folder that its servers register in.
    pub(in crate::agent) folder: String,
    servers: Vec<KnownServer>,
}

/// A [`Recollection`] in the hand-over format.
#[derive(Debug, Deserialize, Serialize)]
struct KnownServer {
    address: String,
    plain: bool,
    remembered_ms: Option<u64>,
    hangs_up: bool,
    dials_fail: bool,
}

impl OfferedListener {
    pub(in crate::agent) fn new(folder: String, recollections: Vec<Recollection<Address>>) -> Self {
        let save = |known: Recollection<Address>| KnownServer {
            address: known.server.to_string(),
            plain: known.plain,
            remembered_ms: known.remembered_for.map(milliseconds),
            hangs_up: known.hangs_up,
            dials_fail: known.dials_fail,
        };
        Self { folder, servers: recollections.into_iter().map(save).collect() }
    }

    pub(in crate::agent) fn recollections(&self) -> impl Iterator<Item = Recollection<Address>> {
        self.servers.iter().filter_map(|known| {
            Some(Recollection {
                server: known.address.parse().ok()?,
                plain: known.plain,
                remembered_for: known.remembered_ms.map(Duration::from_millis),
                hangs_up: known.hangs_up,
                dials_fail: known.dials_fail,
            })
        })
    }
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
    #[serde(default)]
    pub(in crate::agent) health: HealthHistory,
    #[serde(default)]
    probe_period_ms: Option<u32>,
    #[serde(default)]
    admits_for_ms: u32,
}

impl OfferedServer {
    pub(in crate::agent) fn new(server: &ServerHandle, unseen: u32, health: HealthHistory) -> Self {
        let Identity { id, age, probe_period, admits_for } = server.identity();
        Self {
            id,
            age_ms: milliseconds(age),
            up: !server.status().is_down,
            unseen,
            health,
            probe_period_ms: probe_period.map(|period| milliseconds(period) as u32),
            admits_for_ms: milliseconds(admits_for) as u32,
        }
    }

    pub(in crate::agent) fn identity(&self) -> Identity {
        Identity {
            id: self.id.clone(),
            age: Duration::from_millis(self.age_ms),
            probe_period: self.probe_period_ms.map(|period| Duration::from_millis(period.into())),
            admits_for: Duration::from_millis(self.admits_for_ms.into()),
        }
    }
}

fn milliseconds(time: Duration) -> u64 {
    time.as_millis() as u64
}
