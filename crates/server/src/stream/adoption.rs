//! Taking on a stream that a predecessor has admitted.

use tokio::time::Instant;
use zklb_net::sys;
use zklb_protocols::{Follower, SavedFollower};

use super::guard::StreamGuard;
use crate::admission::handshake::Admission;
use crate::handover::Handover;

/// What a server knows of a stream besides its sockets.
#[derive(Debug, Default)]
pub struct StreamStatus {
    /// Whether its client would only come back.
    pub is_bound: bool,
    /// Whether its client prefers this server's zone.
    pub is_at_home: bool,
    /// Whether it has been asked to leave.
    pub is_asked: bool,
    /// Where its frames end.
    pub follower: Option<SavedFollower>,
}

impl Handover {
    /// Counts the stream, and cuts it off when the server's own would be. Needs a tokio runtime.
    pub fn adopt(
        &self,
        StreamStatus { is_bound, is_at_home, is_asked, follower }: StreamStatus,
    ) -> StreamGuard {
        let admission =
            Admission { counted: self.state.counter.adopt(), term: None, at_home: is_at_home };
        let follower = follower.map(|saved| Follower::restore(saved, Instant::now().into()));
        let guard = StreamGuard::following(follower, admission, &self.state, is_bound);
        if is_asked {
            guard.resume_departure();
        }
        let supervisor = guard.supervisor();
        let stopping = self.state.stopping.clone();
        sys::spawn(async move { stopping.run_until_cancelled(supervisor.stream_dropped()).await });
        guard
    }
}
