//! Who takes part, and on what terms.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const SESSION_TIMEOUT: Duration = Duration::from_secs(4);
pub const HEARTBEAT: Duration = Duration::from_millis(400);
/// A cluster that has not settled by now goes into the history as it is.
pub const SETTLE_WITHIN: Duration = Duration::from_secs(45);
pub const BETWEEN_LOOKS: Duration = Duration::from_millis(130);
/// Longer than the longest drain.
pub const HEAL_WITHIN: Duration = Duration::from_secs(20);
/// How long a program takes over its last calls after SIGTERM. Its sidecar withdraws it within two checks, a
/// second apart, and the listener's own check follows within another second.
pub const PROGRAM_DRAIN: Duration = Duration::from_secs(6);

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
}

impl Role {
    /// Those that are ours.
    pub const ACTORS: [Self; 9] = [
        Self::Server,
        Self::HaServer,
        Self::Holder,
        Self::Program,
        Self::Sidecar,
        Self::Listener,
        Self::Client,
        Self::HaClient,
        Self::PlainClient,
    ];

    pub const fn count(self) -> usize {
        match self {
            Self::Server => 4,
            Self::Node | Self::Holder | Self::Program | Self::Sidecar => 3,
            Self::Client | Self::HaServer => 2,
            Self::Ensemble | Self::HaClient | Self::Listener | Self::PlainClient => 1,
        }
    }

    pub fn members(self) -> impl Iterator<Item = Member> {
        (0..self.count()).map(move |index| Member(self, index))
    }

    /// The sessions, or plain connections, that one of them holds from start to end.
    pub const fn sessions(self) -> usize {
        match self {
            Self::Client => 20,
            Self::HaClient => 4,
            Self::PlainClient => 9,
            _ => 0,
        }
    }

    pub fn service(self) -> &'static str {
        match self {
            Self::HaServer | Self::HaClient => "ha",
            Self::Program | Self::Sidecar | Self::Listener | Self::PlainClient => "plain",
            _ => "work",
        }
    }
}

/// A process, and those that replace it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Member(pub Role, pub usize);

impl Member {
    /// The first actor in each role is never ended, so that any leak has the whole run to show. Nor is a
    /// sidecar, since a forwarder would take its calls along.
    pub fn is_mortal(self) -> bool {
        self.0 == Role::Node || (self.1 > 0 && self.0 != Role::Sidecar)
    }

    /// Of a server: every second one is, so that sessions move between the two kinds.
    pub fn is_concurrent(self) -> bool {
        self.1 % 2 == 1
    }

    /// Of a program or its sidecar: the last pair forwards, and the others observe.
    pub fn is_forwarded(self) -> bool {
        self.1 + 1 == Role::Program.count()
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}-{}", self.0, self.1)
    }
}
