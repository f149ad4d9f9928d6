//! The errors of an agent.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::name::RoleName;
use crate::error::Error;

/// Why an agent cannot start, reload or be inspected.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AgentError {
    /// The named role has failed with this error.
    #[error("{0}: {1}")]
    Role(Box<RoleName>, Box<AgentError>),
    /// A sidecar cannot start.
    #[error(transparent)]
    Sidecar(#[from] Error),
    /// The port for metrics or for agent-checks cannot be listened on.
    #[error("cannot listen on {address} for {flag}: {cause}")]
    Listen {
        /// The flag that sets the address.
        flag: &'static str,
        /// The address that could not be bound.
        address: SocketAddr,
        /// The system's error.
        cause: io::Error,
    },
    /// The control socket can be neither reached nor made.
    #[error("cannot use {} for --control: {cause}", path.display())]
    Control {
        /// The socket's path.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// A plain forwarder has been given a socket of the service manager's.
    #[error(
        "--plain must close its port while it is out of service, so take {0} out of the socket unit"
    )]
    Activated(SocketAddr),
    /// A role that is to take another's place has not heard from ZooKeeper in time.
    #[error("cannot take over, since ZooKeeper has not answered within {0:?}")]
    ZooKeeperTimeout(Duration),
    /// A role's program fails the new health check, though it passes the predecessor's.
    #[error("cannot take over, since the program has passed no check within {0:?}: {1}")]
    Unhealthy(Duration, String),
    /// The process with this id has the control socket, but none of our roles. The two may be meant to run side by
    /// side.
    #[error(
        "process {0} has the control socket, and no role like ours; stop it first, or give each a path of its own"
    )]
    Unrelated(u32),
    /// The predecessor has not handed over.
    #[error("cannot take over: {0}")]
    Handover(#[from] HandoverError),
    /// The process at the control socket has not listed its streams.
    #[error(transparent)]
    Inspection(HandoverError),
}

/// Why a hand-over has failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HandoverError {
    /// The connection has ended.
    #[error("the other process has given up or died")]
    Gone,
    /// A message is overdue.
    #[error("the other process has not answered within {0:?}")]
    Late(Duration),
    /// The other process has refused, for this reason.
    #[error("the other process refuses: {0}")]
    Refused(String),
    /// The predecessor writes a later format.
    #[error(
        "the other process has version {0} of the hand-over format, which this release cannot read"
    )]
    Version(u32),
    /// A message cannot be parsed, or has come out of order.
    #[error("the other process has sent {0}")]
    Malformed(String),
    /// Descriptors have been lost on the way.
    #[error("the limit on open files leaves no room for the other process's sockets")]
    Descriptors,
    /// The socket has failed.
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for HandoverError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Gone,
            _ => Self::Io(error),
        }
    }
}
