//! The plain values of the API.

use serde::{Deserialize, Serialize};

use crate::access::Acls;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{self:?}")]
pub enum Error {
    NoHosts,
    Timeout,
    NoNode,
    NoAuth,
    BadVersion,
    NoChildrenForEphemerals,
    NodeExists,
    NotEmpty,
    SessionExpired,
    InvalidAcl,
    AuthFailed,
    SessionMoved,
    Throttled,
    Unimplemented,
    ConnectionLoss,
    ClientClosed,
    Custom(String),
    #[serde(skip)]
    BadArguments(&'static &'static str),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MultiWriteError {
    RequestFailed { source: Error },
    OperationFailed { index: usize, source: Error },
}

impl From<MultiWriteError> for Error {
    fn from(error: MultiWriteError) -> Self {
        let (MultiWriteError::RequestFailed { source }
        | MultiWriteError::OperationFailed { source, .. }) = error;
        source
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum MultiReadResult {
    Data { data: Vec<u8>, stat: Stat },
    Error { err: Error },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    pub czxid: i64,
    pub mzxid: i64,
    pub pzxid: i64,
    pub ctime: i64,
    pub mtime: i64,
    pub version: i32,
    pub ephemeral_owner: i64,
    pub num_children: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CreateMode {
    Persistent,
    Ephemeral,
    EphemeralSequential,
    Container,
}

impl CreateMode {
    pub const fn with_acls(self, acls: Acls<'_>) -> CreateOptions<'_> {
        CreateOptions { mode: self, _acls: acls }
    }
}

#[derive(Clone, Debug)]
pub struct CreateOptions<'a> {
    pub(crate) mode: CreateMode,
    _acls: Acls<'a>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CreateSequence(pub(crate) i64);

impl CreateSequence {
    pub fn into_i64(self) -> i64 {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionId(pub i64);

#[derive(Clone, Debug)]
pub struct SessionInfo(pub(crate) SessionId);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionState {
    Disconnected,
    SyncConnected,
    Expired,
    Closed,
}

impl SessionState {
    pub fn is_terminated(self) -> bool {
        matches!(self, Self::Expired | Self::Closed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EventType {
    Session,
    NodeCreated,
    NodeDeleted,
    NodeDataChanged,
    NodeChildrenChanged,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WatchedEvent {
    pub event_type: EventType,
}
