//! The accept loop. When there is no room for another connection, it evicts one that has stalled in its handshake.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use zklb_log::access::Arrival;
use zklb_log::warn;
use zklb_net::canonical;
use zklb_net::sys::{DescriptorBudget, TcpListener, TcpStream, reset_on_close, spawn_in};
use zklb_wire::Reason;

use crate::admission::pending::{PendingHandshakes, PendingSlot};
use crate::own_waker::with_own_waker;
use crate::state::State;

/// The pause after a failed accept, whose cause is nearly always a lack of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// How often the loop checks for room while the server has none.
const ROOM_PAUSE: Duration = Duration::from_millis(5);

/// A connection that has just been accepted. Nothing has been read from it.
pub(crate) struct Incoming {
    pub(crate) socket: TcpStream,
    pub(crate) arrival: Arrival,
    pub(crate) slot: PendingSlot,
}

/// Runs `serve` for each connection, as a task in `connections`, until `closing` completes.
pub(crate) async fn accept<T, Task: Future<Output = ()> + Send + 'static>(
    listener: &TcpListener,
    pending: &Arc<PendingHandshakes>,
    state: &State,
    descriptors: &DescriptorBudget,
    connections: &mut JoinSet<()>,
    serve: impl Fn(Incoming) -> Task,
    closing: impl Future<Output = T>,
) -> T {
    let max_handshakes = state.config.max_handshakes.get() as usize;
    let mut failing = false;
    let start = |connections: &mut JoinSet<()>, (socket, peer): (TcpStream, SocketAddr)| {
        let peer = canonical(peer);
        let now = Instant::now();
        let arrival = Arrival { client: peer, at: now.into() };
        let slot = pending.enter(peer.ip(), now);
        let reservation = descriptors.reserve();
        spawn_in(
            connections,
            serve(Incoming { socket, arrival, slot }).map(|()| drop(reservation)),
        );
    };
    let accept_all = async {
        loop {
            let accepted = tokio::select! {
                Some(_) = connections.join_next() => continue,
                accepted = listener.accept() => accepted,
            };
            let accepted = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        warn!("cannot accept connections for now: {error}");
                    }
                    sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            failing = false;
            if !admits(state, &accepted) {
                continue;
            }
            while connections.try_join_next().is_some() {}
            while descriptors.is_exhausted() || pending.len() >= max_handshakes {
                if let Some(source) = pending.evict(Instant::now()) {
                    warn!(
                        "closing a connection from {source} that has not said hello, to make room"
                    );
                }
                // With no connection of its own, the server waits for those of the process's other servers.
                if let Ok(None) = timeout(ROOM_PAUSE, connections.join_next()).await {
                    sleep(ROOM_PAUSE).await;
                }
            }
            start(connections, accepted);
        }
    };
    let outcome = tokio::select! {
        outcome = with_own_waker(closing) => outcome,
        never = accept_all => never,
    };
    // A client that sends no hello regards a connection in the kernel's backlog as open, and closing the port would
    // reset it. So the backlog is emptied first.
    while !descriptors.is_exhausted()
        && let Some(Ok(accepted)) = listener.accept().now_or_never()
    {
        if admits(state, &accepted) {
            start(connections, accepted);
        }
    }
    outcome
}

/// Applies the allow list. A peer that is not on it is reset before it is read from or takes a pending slot.
fn admits(state: &State, (socket, peer): &(TcpStream, SocketAddr)) -> bool {
    let client = canonical(*peer);
    if state.config.allowed.as_ref().is_none_or(|allowed| allowed.admits(client)) {
        return true;
    }
    state.note_refusal(Arrival { client, at: Instant::now().into() }, Reason::Denied);
    reset_on_close(socket);
    false
}
