//! What the bots and the servers say to each other.

use serde::{Deserialize, Serialize};
use zklb_client::Method;

/// Adds a line to the room's document, and returns its `seq`.
#[derive(Clone, Deserialize, Serialize)]
pub struct Edit {
    pub author: String,
    /// Differs from that of the author's last edit, so that one which is sent again is applied only once.
    pub number: i64,
    pub text: String,
}

impl Method for Edit {
    const NAME: &str = "edit";
    type Reply = i64;

    fn is_idempotent(&self) -> bool {
        true
    }
}

/// Streams the room's entries that follow the one with this `seq`.
#[derive(Deserialize, Serialize)]
pub struct History {
    pub after: i64,
}

impl Method for History {
    const NAME: &str = "history";
    type Reply = Entry;
}

/// An edit that has been applied. Each is pushed to everybody in its room.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Entry {
    pub room: String,
    /// Counts the room's edits from 1.
    pub seq: i64,
    /// The fencing token of the owner that applied it.
    pub token: u64,
    pub text: String,
}
