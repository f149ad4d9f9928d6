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

/// What a process is there for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Role {
    /// A node of the ensemble.
    Node,
    Server,
    Client,
    /// Contends for one mutex.
    Holder,
    /// One of an active/standby pair.
    HaServer,
    HaClient,
}

impl Role {
    /// Those that are ours.
    pub const ACTORS: [Self; 5] =
        [Self::Server, Self::HaServer, Self::Holder, Self::Client, Self::HaClient];

    pub const fn count(self) -> usize {
        match self {
            Self::Server => 4,
            Self::Node | Self::Holder => 3,
            Self::Client | Self::HaServer => 2,
            Self::HaClient => 1,
        }
    }

    pub fn members(self) -> impl Iterator<Item = Member> {
        (0..self.count()).map(move |index| Member(self, index))
    }

    /// The sessions that one of them holds from start to end.
    pub const fn sessions(self) -> usize {
        match self {
            Self::Client => 20,
            Self::HaClient => 4,
            _ => 0,
        }
    }

    pub fn service(self) -> &'static str {
        if matches!(self, Self::HaServer | Self::HaClient) { "ha" } else { "work" }
    }
}

/// A process, and those that replace it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Member(pub Role, pub usize);

impl Member {
    /// The first actor in each role is never ended, so that any leak has the whole run to show.
    pub fn is_mortal(self) -> bool {
        self.0 == Role::Node || self.1 > 0
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}-{}", self.0, self.1)
    }
}
