//! The request to leave, and the times by which a protocol chooses its moment.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// Messages that cross a goodbye can be lost, so a goodbye waits until nothing has passed for this long.
const QUIET: Duration = Duration::from_millis(50);
/// How long a goodbye waits for a connection to be quiet.
pub(crate) const WAIT_FOR_QUIET: Duration = Duration::from_secs(1);
/// A connection that is [`Resting`](crate::Readiness::Resting) moves without loss once it has been silent this long.
pub(crate) const REST: Duration = Duration::from_millis(250);

/// How much a move may cost its client. Each allows more than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Urgency {
    /// The move is made only at a moment when it loses nothing, which may never come.
    Lossless,
    /// The client must go and there is no deadline, as in an ordered drain.
    Patient,
    /// The client must go within seconds: the server is stopping, or the user has consented to such moves.
    Prompt,
    /// The connection is about to be cut, so any goodbye is better than none.
    Immediate,
}

impl Urgency {
    /// How far into a stop its goodbyes become [immediate](Self::Immediate). A tenth of `drain_timeout` is then left
    /// for them to arrive.
    pub fn immediate_after(drain_timeout: Duration) -> Duration {
        drain_timeout - drain_timeout / 10
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) urgency: Urgency,
    pub(crate) since: Instant,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub(crate) now: Instant,
    pub(crate) request: Option<Request>,
    /// When bytes last passed.
    pub(crate) active_at: Instant,
    /// When the follower last inserted something.
    pub(crate) inserted_at: Instant,
}

impl Timing {
    pub(crate) fn new(now: Instant) -> Self {
        Self { now, request: None, active_at: now, inserted_at: now }
    }

    /// The request, if it allows a move that can lose something.
    pub(crate) fn lossy_request(&self) -> Option<Request> {
        self.request.filter(|request| request.urgency > Urgency::Lossless)
    }

    /// When the connection will have been quiet, or else when the wait for that is over.
    pub(crate) fn once_quiet(&self, request: Request) -> Instant {
        (self.active_at + QUIET).min(request.since + WAIT_FOR_QUIET)
    }
}
