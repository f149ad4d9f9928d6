//! The failures of calls to ZooKeeper.

/// Why a call to ZooKeeper, or an attempt to connect, failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// An attempt to connect got no session from the node.
    #[error("no node answers")]
    Unreachable,
    /// The connection was lost before the reply came.
    #[error("the connection to ZooKeeper was lost")]
    ConnectionLoss,
    /// The socket failed, or the node put the request off, for this reason.
    #[error("{0}")]
    Interrupted(String),
    /// ZooKeeper has expired the session.
    #[error("the session has expired")]
    SessionExpired,
    /// The session's owner has closed it.
    #[error("the session has been closed")]
    ClientClosed,
    /// The znode, or the parent of one to be created, does not exist.
    #[error("the znode does not exist")]
    NoNode,
    /// The znode to be created exists.
    #[error("the znode exists already")]
    NodeExists,
    /// The znode does not have the expected version.
    #[error("the znode has another version")]
    BadVersion,
    /// The znode to be deleted has children.
    #[error("the znode has children")]
    NotEmpty,
    /// The parent of the znode to be created is ephemeral.
    #[error("an ephemeral znode cannot have children")]
    NoChildrenForEphemerals,
    /// The znode's ACL forbids the call.
    #[error("not authorized")]
    NoAuth,
    /// The ensemble does not accept the credentials.
    #[error("authentication failed")]
    AuthFailed,
    /// The ACL is empty, or has a scheme that the ensemble does not know.
    #[error("the ACL is not valid")]
    InvalidAcl,
    /// Any other refusal, which no caller treats specially.
    #[error("{0}")]
    Other(String),
}

impl Error {
    /// Whether the call is worth repeating on a later connection. The failed call may have taken effect.
    pub fn is_transient(&self) -> bool {
        use Error::{ClientClosed, ConnectionLoss, Interrupted, SessionExpired};
        matches!(self, ConnectionLoss | Interrupted(_) | SessionExpired | ClientClosed)
    }
}

/// Why a [transaction](crate::Connection::multi) failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MultiError {
    /// The index of the operation that ZooKeeper refused, or `None` if the request failed as a whole.
    pub index: Option<usize>,
    /// The failure.
    pub cause: Error,
}

impl From<MultiError> for Error {
    fn from(error: MultiError) -> Self {
        error.cause
    }
}

impl From<Error> for MultiError {
    fn from(cause: Error) -> Self {
        Self { index: None, cause }
    }
}
