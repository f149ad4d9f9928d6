//! The processes of a run, and the timeouts that they share.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const SESSION_TIMEOUT: Duration = Duration::from_secs(4);
pub const HEARTBEAT: Duration = Duration::from_millis(400);
/// If the cluster has not settled this long after a phase, its snapshot is recorded as it is.
pub const SETTLE_WITHIN: Duration = Duration::from_secs(45);
pub const POLL_INTERVAL: Duration = Duration::from_millis(130);
/// How long the end of a fault may take. It is longer than the longest drain.
pub const HEAL_WITHIN: Duration = Duration::from_secs(20);
/// How long a program takes over its last calls after SIGTERM. Its sidecar withdraws it within two checks, a
/// second apart, and the listener's own check follows within another second.
pub const PROGRAM_DRAIN: Duration = Duration::from_secs(6);

/// The service whose forwarders follow HTTP/2, and ask its clients to move.
pub const FORWARDED_HTTP2: &str = "forwarded-http2";
/// The service that has only observers, so that its listener follows HTTP/2.
pub const OBSERVED_HTTP2: &str = "observed-http2";

/// What a process is there for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Role {
    /// All the nodes together.
    Ensemble,
    /// A node of the ensemble.
    Node,
    Server,
    Client,
    /// Contends for one mutex.
    Holder,
    /// One of an active/standby pair.
    HaServer,
    HaClient,
    /// A plain TCP server, which knows nothing of zklb.
    Program,
    /// Registers the program that has its index, as an observer or a [forwarder](Member::is_forwarded).
    Sidecar,
    Listener,
    /// Calls the programs through the listener.
    PlainClient,
    /// A real `zklb agent`. The first runs a listener for each HTTP/2 service, and the second runs the forwarders and
    /// the observers of the HTTP/2 programs.
    Agent,
    /// An HTTP/2 server. Two are behind forwarders with `--protocol`, and two are observed.
    Http2Program,
    /// Calls the HTTP/2 programs through both of the first agent's listeners.
    Http2Client,
}

impl Role {
    /// Every role but ZooKeeper's.
    pub const WORKERS: [Self; 12] = [
        Self::Server,
        Self::HaServer,
        Self::Holder,
        Self::Program,
        Self::Sidecar,
        Self::Listener,
        Self::Http2Program,
        Self::Agent,
        Self::Client,
        Self::HaClient,
        Self::PlainClient,
        Self::Http2Client,
    ];

    pub const fn count(self) -> usize {
        match self {
            Self::Server | Self::Http2Program => 4,
            Self::Node | Self::Holder | Self::Program | Self::Sidecar => 3,
            Self::Client | Self::HaServer | Self::Agent => 2,
            Self::Ensemble
            | Self::HaClient
            | Self::Listener
            | Self::PlainClient
            | Self::Http2Client => 1,
        }
    }

    pub fn members(self) -> impl Iterator<Item = Member> {
        (0..self.count()).map(move |index| Member(self, index))
    }

    /// The sessions, or plain connections, that one of them holds from start to end.
    pub const fn sessions(self) -> usize {
        match self {
            Self::Client | Self::Http2Client => 20,
            Self::HaClient => 4,
            Self::PlainClient => 9,
            _ => 0,
        }
    }
}

/// A process, and those that replace it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Member(pub Role, pub usize);

impl Member {
    /// Whether a fault may end the process. The first of each role is never ended, so that a leak has the whole run to
    /// show. Nor is a sidecar, since a forwarder would take its calls along.
    pub fn may_be_ended(self) -> bool {
        self.0 == Role::Node || (self.1 > 0 && self.0 != Role::Sidecar)
    }

    /// Whether this server runs a session's requests concurrently. Every second one does, so that sessions move between
    /// the two kinds.
    pub fn is_concurrent(self) -> bool {
        self.1 % 2 == 1
    }

    /// Whether this program, or this sidecar's program, is behind a forwarder. The others are observed.
    pub fn is_forwarded(self) -> bool {
        match self.0 {
            Role::Http2Program => self.1 < 2,
            _ => self.1 + 1 == Role::Program.count(),
        }
    }

    /// Whether its memory and descriptors are checked for growth. That takes zklb's code, in a process that lasts.
    pub fn is_watched_for_leaks(self) -> bool {
        !self.may_be_ended()
            && !matches!(self.0, Role::Agent | Role::Http2Program | Role::Http2Client)
    }

    /// The service that it serves or calls.
    pub fn service(self) -> &'static str {
        match self.0 {
            Role::HaServer | Role::HaClient => "ha",
            Role::Program | Role::Sidecar | Role::Listener | Role::PlainClient => "plain",
            Role::Http2Program if self.is_forwarded() => FORWARDED_HTTP2,
            Role::Http2Program => OBSERVED_HTTP2,
            _ => "work",
        }
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}-{}", self.0, self.1)
    }
}
