//! Passing roles from a predecessor to a successor. `docs/handover.md` has the messages.
//!
//! The predecessor alone decides, by sending `commit`. Until then the successor only holds descriptors, and neither
//! reads nor writes one, so its death costs nothing. After that the predecessor never touches a stream that it has
//! sent.

pub(super) mod channel;
pub(super) mod message;
pub(super) mod predecessor;
pub(super) mod successor;

use std::time::Duration;

/// How long a successor has to read ZooKeeper and check its programs.
const PREPARE_WITHIN: Duration = Duration::from_secs(10);
