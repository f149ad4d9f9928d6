//! The schedule of faults, which a seed fixes.
//!
//! Faults come in phases, and overlap within a phase. A round of two or three minutes has every scenario, in an order
//! that the seed chooses, and each with further faults at random.
//!
//! | Scenario | What happens |
//! |---|---|
//! | Mixed | SIGKILL, SIGTERM, SIGSTOP, and partitions in one or both directions. |
//! | Roll servers | Servers and plain programs get SIGTERM. Each agent is upgraded and reloaded, while HTTP/2 programs are drained. |
//! | Roll nodes | Each ZooKeeper node is killed in turn. |
//! | Lose quorum | Two or three nodes fail for 5 to 8 s. |
//! | Reconfigure | The nodes restart with other limits on session timeouts, and every holder and leader is cut off until it expires. |
//! | Restore | ZooKeeper's data is copied. Later the ensemble is kept down for a session timeout, and started on the copy. |

mod phases;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::phases::{Targets, phases};
use crate::members::{Member, Role, SESSION_TIMEOUT};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub kind: Kind,
    pub target: Member,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// SIGKILL, and later a new process.
    Kill,
    /// SIGTERM, and later a new process.
    Stop,
    /// SIGSTOP, and later SIGCONT.
    Freeze,
    /// A partition from the ensemble, or from the rest of it.
    Isolate(Cut),
    /// A partition of a server from its clients.
    Sever(Cut),
    /// SIGKILL of a node, and later a new process with these limits, which stay until the next such fault.
    Reconfigure(SessionLimits),
    /// A copy is made of the ensemble's data.
    BackUp,
    /// SIGKILL of every node, and later new processes on the latest copy.
    Restore,
    /// A second agent takes over from the running one.
    Upgrade,
    /// Every role in an agent's file is changed, and the agent gets SIGHUP.
    Reload,
    /// `zklb drain` of an HTTP/2 program, and later `zklb undrain`.
    Drain,
}

/// How ZooKeeper's limits on session timeouts stand to the one that the workers ask for.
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
    /// The timeout that a worker gets.
    pub fn granted(self) -> Duration {
        match self {
            Self::Usual => SESSION_TIMEOUT,
            // A lease that was computed from the usual timeout lasts for over half of it after a cut, so it would
            // outlast a session with this timeout.
            Self::Lower => SESSION_TIMEOUT * 2 / 5,
            Self::Higher => SESSION_TIMEOUT * 3 / 2,
        }
    }
}

/// What a partition does to the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cut {
    Both,
    Requests,
    Replies,
    Reset,
}

impl Fault {
    /// Whether the fault takes a server away from its sessions without notice.
    pub fn strands_sessions(self) -> bool {
        self.target.0 == Role::Server
            && matches!(self.kind, Kind::Kill | Kind::Freeze | Kind::Sever(_))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.kind, self.target)
    }
}

/// A fault, with its times from the start of its phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedFault {
    pub fault: Fault,
    pub from: Duration,
    pub until: Duration,
}

/// When each fault of a phase begins (`true`) and ends, in order of time.
pub fn steps(faults: &[TimedFault]) -> Vec<(Duration, Fault, bool)> {
    let steps =
        faults.iter().flat_map(|it| [(it.from, it.fault, true), (it.until, it.fault, false)]);
    let mut steps = Vec::from_iter(steps);
    steps.sort_by_key(|(time, ..)| *time);
    steps
}
