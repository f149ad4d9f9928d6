//! All that a stream is besides its two sockets. These types are part of the hand-over format: a field may be added
//! with a default, and none may be renamed.

use std::ops::Not;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use zklb_protocols::SavedFollower;
use zklb_protocols::database::SavedDatabase;

use crate::relay::history::SavedHistory;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct SavedStream {
    #[serde(skip_serializing_if = "SavedFlow::is_idle")]
    pub(crate) from_client: SavedFlow,
    #[serde(skip_serializing_if = "SavedFlow::is_idle")]
    pub(crate) from_server: SavedFlow,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) history: Option<SavedHistory>,
    /// Whether bytes have gone to a peer whose own output had ended.
    #[serde(skip_serializing_if = "Not::not")]
    pub(crate) written_after_end: bool,

    /// In a listener, the address under which the stream's server is listed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) server: String,
    /// Whether that server is dialled with no hello.
    #[serde(skip_serializing_if = "Not::not")]
    pub(crate) plain: bool,
    /// Whether the stream was opened while that server was listed, so that its staying open shows that the same process
    /// still has the address.
    #[serde(skip_serializing_if = "Not::not")]
    pub(crate) proves_server: bool,

    /// In a forwarder, whether the client would only come back.
    #[serde(skip_serializing_if = "Not::not")]
    pub(crate) bound: bool,
    /// Whether the client prefers the forwarder's zone.
    #[serde(skip_serializing_if = "Not::not")]
    pub(crate) at_home: bool,
    /// Whether the client has been asked to leave.
    #[serde(skip_serializing_if = "Not::not")]
    pub(crate) asked: bool,
    /// Without one, the stream is relayed as it is and never asked to leave in its protocol.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) follower: Option<Box<SavedFollower>>,
    /// In a listener for a database, the session.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) database: Option<Box<SavedDatabase>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct SavedFlow {
    /// What has been read and not yet written. It travels apart from the rest, which has its length.
    #[serde(skip)]
    pub(crate) backlog: Bytes,
    pub(crate) backlog_length: usize,
    /// Whether the sink's output is to end after the backlog, though the source goes on.
    pub(crate) ends_early: bool,
    pub(crate) ended: bool,
}

impl SavedFlow {
    fn is_idle(&self) -> bool {
        *self == Self::default()
    }
}
