//! Taking on a stream that a predecessor has admitted.

use std::sync::Arc;

use tokio::time::Instant;
use zklb_net::sys;
use zklb_protocols::{Follower, SavedFollower};

use super::guard::StreamGuard;
use crate::admission::handshake::Admission;
use crate::state::State;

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

/// Counts the stream, and has it cut off when the server's own streams are.
pub(crate) fn adopt(state: &Arc<State>, status: StreamStatus) -> StreamGuard {
    let StreamStatus { is_bound, is_at_home, is_asked, follower } = status;
    let admission = Admission { counted: state.counter.adopt(), term: None, at_home: is_at_home };
    let follower = follower.map(|saved| Follower::restore(saved, Instant::now().into()));
    let guard = StreamGuard::following(follower, admission, state, is_bound);
    if is_asked {
        guard.resume_departure();
    }
    let supervisor = guard.supervisor();
    let stopping = state.stopping.clone();
    sys::spawn(async move { stopping.run_until_cancelled(supervisor.stream_dropped()).await });
    guard
}
