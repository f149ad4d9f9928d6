//! Why a server's program is down, and what follows from that.

use std::ops::Not;

use serde::{Deserialize, Serialize};

/// A program's failure of its health check, as its sidecar publishes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Outage {
    /// What the latest failed check found. It holds nothing that the check has sent.
    pub cause: String,
    /// When the first of the failed checks ended, in milliseconds since 1970.
    pub since: u64,
    /// Whether the program itself asks its clients to go elsewhere, as by gRPC's `NOT_SERVING`.
    #[serde(skip_serializing_if = "Not::not")]
    pub announced: bool,
    /// Whether the open connections to the program are to be reset.
    #[serde(skip_serializing_if = "Not::not")]
    pub close: bool,
    /// Whether the server is draining too, as it is during a planned restart.
    #[serde(skip_serializing_if = "Not::not")]
    pub draining: bool,
    /// Whether the server is an active/standby one, which takes no connections when it returns unless it is elected.
    #[serde(skip_serializing_if = "Not::not")]
    pub standby: bool,
}
