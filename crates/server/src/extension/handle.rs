//! Controlling a running server from outside: its health, its stages, and what it knows of its peers.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use zklb_balance::Member;
use zklb_net::sys::TcpListener;
use zklb_registry::Peers;

use super::{Health, Identity, Stage, StreamGuard, StreamStatus};
use crate::admission::pending::PendingHandshakes;
use crate::monitor::Monitor;
use crate::rebalance::peers;
use crate::state::State;
use crate::stream::adoption;

/// Controls a [`StreamServer`](super::StreamServer) or an [`ExternalServer`](super::ExternalServer) while it runs.
#[derive(Clone, Debug)]
pub struct ServerHandle {
    state: Arc<State>,
    /// `None` if the server accepts no connections itself.
    pending: Option<Arc<PendingHandshakes>>,
}

/// The conditions that decide whether a server takes new connections.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ServerStatus {
    /// Whether its last reported health is other than [`Health::Up`].
    pub is_down: bool,
    /// Whether it is stopping, or has been ordered to drain.
    pub is_draining: bool,
    /// Whether it is an active/standby server that does not lead.
    pub is_standby: bool,
    /// Whether it has as many connections as its cap allows.
    pub is_full: bool,
}

impl ServerHandle {
    pub(super) fn new(state: Arc<State>, pending: Option<Arc<PendingHandshakes>>) -> Self {
        Self { state, pending }
    }

    /// The server's metrics and readiness. It counts nothing unless this is called.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.state.clone())
    }

    /// The server's status at this moment.
    pub fn status(&self) -> ServerStatus {
        let status = self.state.counter.status();
        ServerStatus {
            is_down: status.is_down(),
            is_draining: status.is_draining(),
            is_standby: status.standby,
            is_full: status.count.connections >= status.cap,
        }
    }

    /// Reports the outcome of the owner's health checks. A server that is not up has no record, and admits nobody.
    pub fn set_health(&self, health: Health) {
        self.state.counter.set_health(health);
    }

    /// Waits until the server has been reported [up](Health::Up).
    pub async fn healthy(&self) {
        let _ = self.state.counter.subscribe().wait_for(|now| !now.is_down()).await;
    }

    /// Waits until the server has read its live settings and any drain order. Without ZooKeeper it returns at once.
    pub async fn settings_loaded(&self) {
        if self.state.registry.is_some() {
            let _ = self.state.counter.subscribe().wait_for(|now| now.address.is_some()).await;
        }
    }

    /// A reader of the loads of the server's peers. `None` if the server does not use ZooKeeper.
    pub fn peers(&self) -> Option<PeerReader> {
        let peers = Peers::new(self.state.registry.as_ref()?);
        Some(PeerReader { state: self.state.clone(), peers })
    }
}

/// Replacing one server by another. [`Stage`] describes the steps.
impl ServerHandle {
    /// Moves the server to `stage`.
    pub fn set_stage(&self, stage: Stage) {
        self.state.update_directives(|directives| directives.stage = stage);
    }

    /// Waits until the server is in `stage` or a later one.
    pub async fn stage_reached(&self, stage: Stage) {
        self.state.until_stage(|now| now >= stage).await;
    }

    /// What a successor must be [given](crate::Builder::staged) in order to take this server's place.
    pub fn identity(&self) -> Identity {
        Identity {
            id: self.state.znode.clone(),
            age: self.state.inherited_age().saturating_add(self.state.started.elapsed()),
        }
    }

    /// The server's listening socket, while that is open.
    pub fn listener(&self) -> Option<Arc<TcpListener>> {
        self.state.port.lock().upgrade()
    }

    /// Counts a stream that a predecessor has admitted, even over the cap. It is asked to leave and cut off like any
    /// other. Needs a tokio runtime.
    pub fn adopt(&self, status: StreamStatus) -> StreamGuard {
        adoption::adopt(&self.state, status)
    }

    /// Waits until this server has replaced its predecessor's record. The predecessor can then close its ZooKeeper
    /// session without the record disappearing.
    pub async fn record_replaced(&self) {
        if self.state.registry.is_some() {
            tokio::select! {
                () = self.state.has_replaced_record.cancelled() => {}
                () = self.stage_reached(Stage::Replaced) => {}
            }
        }
    }

    /// How many connections the server and its predecessor hold, including those that are not admitted yet. An
    /// [`ExternalServer`](super::ExternalServer) holds none.
    pub fn connections(&self) -> u32 {
        // Reading the pending ones first can count a connection twice as it is admitted, but never misses it.
        let Some(pending) = self.pending.as_ref().map(|it| it.len() as u32) else { return 0 };
        let status = self.state.counter.status();
        let counted = status.count.connections.saturating_sub(status.handover.successor);
        counted.saturating_add(pending)
    }

    /// Says how many connections the predecessor still holds. They count toward this server's load and cap.
    pub fn set_predecessor_connections(&self, connections: u32) {
        self.state.counter.update_handover_counts(|it| it.predecessor = connections);
    }

    /// Says how many connections have gone to the successor. They still count toward this server's cap, so that the
    /// handshakes under way here cannot exceed it.
    pub fn set_successor_connections(&self, connections: u32) {
        self.state.counter.update_handover_counts(|it| it.successor = connections);
    }

    /// Says that the server is about to stop and will not come back. Clients then do not fall back on an
    /// [`ExternalServer`](super::ExternalServer)'s program while it drains.
    pub fn set_removed(&self) {
        self.state.is_last_resort.store(false, Ordering::Relaxed);
    }
}

/// Reads the loads of the servers that share a server's clients.
pub struct PeerReader {
    state: Arc<State>,
    peers: Peers,
}

impl PeerReader {
    /// The server itself and a sample of its peers, each peer with the number of servers that it represents. `None`
    /// while ZooKeeper is away, is slow, or does not list this server.
    pub async fn read(&mut self) -> Option<(Member, Vec<(Member, f64)>)> {
        let prefers_own_zone = self.state.table.prefers_own_zone();
        peers::read(&self.state, self.state.registry.as_ref()?, &mut self.peers, prefers_own_zone)
            .await
    }

    /// How many servers the service had at the last read.
    pub fn fleet_size(&self) -> usize {
        self.peers.names().len()
    }
}

impl fmt::Debug for PeerReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PeerReader").finish_non_exhaustive()
    }
}
