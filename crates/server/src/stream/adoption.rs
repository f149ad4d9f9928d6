//! Taking on a stream that a predecessor has admitted.

use std::sync::Arc;

use tokio::time::Instant;
use zklb_net::sys::{self, DescriptorBudget};
use zklb_protocols::{Follower, SavedFollower};

use super::guard::StreamGuard;
use crate::admission::handshake::Admission;
use crate::state::State;

/// What a server knows of a stream besides its sockets. A successor needs it to adopt the stream.
#[derive(Debug, Default)]
pub struct StreamStatus {
    /// Whether the client's policy would bring it back to this server, so that it is moved only when it must be.
    pub is_bound: bool,
    /// Whether the client prefers this server's zone.
    pub prefers_zone: bool,
    /// Whether the stream has been asked to leave.
    pub is_asked: bool,
    /// The state of the stream's protocol, such as where its frames end.
    pub follower: Option<SavedFollower>,
}

/// Counts the stream, and has it cut off when the server's own streams are.
pub(crate) fn adopt(state: &Arc<State>, status: StreamStatus) -> StreamGuard {
    let StreamStatus { is_bound, prefers_zone, is_asked, follower } = status;
    let admission = Admission { counted: state.counter.adopt(), term: None, prefers_zone };
    let follower = follower.map(|saved| Follower::restore(saved, Instant::now().into()));
    let guard = StreamGuard::following(follower, admission, state, is_bound);
    if is_asked {
        guard.resume_departure();
    }
    let supervisor = guard.supervisor();
    let stopping = state.stopping.clone();
    let reservation = state.descriptors.as_ref().map(DescriptorBudget::reserve);
    sys::spawn(async move {
        stopping.run_until_cancelled(supervisor.stream_dropped()).await;
        drop(reservation);
    });
    guard
}
