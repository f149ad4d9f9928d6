//! Which faults come when. A seed always gives the same ones.

mod episodes;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::episodes::{Victims, episodes};
use crate::cast::{Member, Role, SESSION_TIMEOUT};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub harm: Harm,
    pub victim: Member,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Harm {
    /// SIGKILL, and later a new process.
    Kill,
    /// SIGTERM, and later a new process.
    Stop,
    /// SIGSTOP, and later SIGCONT.
    Freeze,
    /// A partition from the ensemble, or from the rest of it.
    Isolate(Way),
    /// A partition of a server from its clients.
    Sever(Way),
    /// SIGKILL of a node, and later a new process with these limits, which stay until the next such fault.
    Reconfigure(SessionLimits),
    /// A copy is made of the ensemble's data.
    BackUp,
    /// SIGKILL of every node, and later new processes on the latest copy.
    Restore,
}

/// How ZooKeeper's limits on session timeouts stand to the one that the actors ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SessionLimits {
    /// They allow it.
    Usual,
    /// `maxSessionTimeout` is below it.
    Lower,
    /// `minSessionTimeout` is above it.
    Higher,
}

impl SessionLimits {
    /// The timeout that an actor gets.
    pub fn granted(self) -> Duration {
        match self {
            Self::Usual => SESSION_TIMEOUT,
            // A lease on the usual timeout outlasts a cut by more than half of that, and so outlasts this one.
            Self::Lower => SESSION_TIMEOUT * 2 / 5,
            Self::Higher => SESSION_TIMEOUT * 3 / 2,
        }
    }
}

/// What a partition does to the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    Both,
    Requests,
    Replies,
    Reset,
}

impl Fault {
    /// Whether it takes a server from its sessions with no notice.
    pub fn strands_sessions(self) -> bool {
        self.victim.0 == Role::Server
            && matches!(self.harm, Harm::Kill | Harm::Freeze | Harm::Sever(_))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.harm, self.victim)
    }
}

/// A fault, with its times from the start of its episode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cue {
    pub fault: Fault,
    pub from: Duration,
    pub until: Duration,
}

/// When each fault of an episode begins (`true`) and ends, in order of time.
pub fn steps(cues: &[Cue]) -> Vec<(Duration, Fault, bool)> {
    let steps = cues.iter().flat_map(|it| [(it.from, it.fault, true), (it.until, it.fault, false)]);
    let mut steps = Vec::from_iter(steps);
    steps.sort_by_key(|(time, ..)| *time);
    steps
}
