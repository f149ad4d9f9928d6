//! Controlling a running server from outside: its health, its stages, and what it knows of its peers.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;
use zklb_balance::Member;
use zklb_net::sys::TcpListener;
use zklb_registry::{Peers, Registry, Replication};

use super::{Health, Identity, Stage, StreamGuard, StreamStatus};
use crate::admission::pending::PendingHandshakes;
use crate::monitor::Monitor;
use crate::rebalance::peers;
use crate::state::State;
use crate::state::work::WorkReporter;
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

/// The connections that a server holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    /// All of them, including those that are not admitted yet.
    pub connections: u32,
    /// How many of those are no load.
    pub finishing: u32,
}

impl Held {
    /// These connections and `others` together.
    #[must_use]
    pub fn with(self, others: Self) -> Self {
        Self {
            connections: self.connections.saturating_add(others.connections),
            finishing: self.finishing.saturating_add(others.finishing),
        }
    }

    /// These connections but for `some` of them.
    #[must_use]
    pub fn without(self, some: Self) -> Self {
        Self {
            connections: self.connections.saturating_sub(some.connections),
            finishing: self.finishing.saturating_sub(some.finishing),
        }
    }
}

impl ServerHandle {
    pub(super) fn new(state: Arc<State>, pending: Option<Arc<PendingHandshakes>>) -> Self {
        Self { state, pending }
    }

    /// The server's metrics and readiness. It counts nothing unless this is called.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.state.clone())
    }

    /// Lets the program report its own figure of work.
    pub fn work_reporter(&self) -> WorkReporter {
        WorkReporter::new(self.state.clone())
    }

    /// The server's status at this moment.
    pub fn status(&self) -> ServerStatus {
        let status = self.state.counter.status();
        ServerStatus {
            is_down: status.is_down(),
            is_draining: status.is_draining(),
            is_standby: status.standby,
            is_full: status.is_full(),
        }
    }

    /// Reports the outcome of one of the owner's health checks. An outage that says so also closes the streams.
    pub fn set_health(&self, health: Health) {
        self.state.set_health(health);
    }

    /// Publishes what a check has found out about a database.
    pub fn set_replication(&self, replication: Option<Replication>) {
        self.state.counter.set_replication(replication);
    }

    /// The server's service in ZooKeeper, if it is registered there.
    pub fn registry(&self) -> Option<&Registry> {
        self.state.registry.as_ref()
    }

    /// The latest health that has been reported.
    pub fn health(&self) -> Health {
        self.state.counter.status().health
    }

    /// Waits for a health that meets `condition`.
    pub async fn until_health(&self, condition: impl Fn(&Health) -> bool) {
        self.state.counter.until(|now| condition(&now.health)).await;
    }

    /// The number of the check that a rollout asks for, if it does. The owner [confirms](Self::confirm_check) it when a
    /// check has passed that began after this call.
    pub fn requested_check(&self) -> Option<u64> {
        self.state.directives().borrow().drain?.check
    }

    /// Waits until the [requested check](Self::requested_check) is another than `known`.
    pub async fn check_requested(&self, known: Option<u64>) {
        let is_new = |check: Option<u64>| check.is_some() && check != known;
        let _ =
            self.state.directives().wait_for(|now| is_new(now.drain.and_then(|it| it.check))).await;
    }

    /// Publishes that the requested check with this `number` has passed.
    pub fn confirm_check(&self, number: Option<u64>) {
        self.state.counter.set_checked(number);
    }

    /// Has every stream reset, because the program is down.
    pub fn close_streams(&self) {
        self.state.table.close_all();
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
        let now = Instant::now();
        let status = self.state.counter.status();
        Identity {
            id: self.state.znode.clone(),
            age: status.warm_up.age(now),
            probe_period: self.state.probes.lock().period(now),
            admits_for: status.admits_until.map_or(Duration::ZERO, |until| until - now),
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

    /// Whether this server has replaced its predecessor's record. The predecessor can then close its ZooKeeper session
    /// without the record disappearing.
    pub fn has_replaced_record(&self) -> bool {
        self.state.registry.is_none()
            || self.state.has_replaced_record.load(Ordering::Relaxed)
            || self.state.stage() == Stage::Replaced
    }

    /// The connections that the server and its predecessors hold. An [`ExternalServer`](super::ExternalServer) holds
    /// none.
    pub fn held(&self) -> Held {
        // Reading the pending ones first can count a connection twice as it is admitted, but never misses it.
        let Some(pending) = self.pending.as_ref().map(|it| it.len() as u32) else {
            return Held::default();
        };
        let status = self.state.counter.status();
        let finishing = status.stragglers.saturating_add(status.half_closed);
        let load = status.count.connections.saturating_sub(status.handover.successor);
        Held { connections: load.saturating_add(finishing).saturating_add(pending), finishing }
    }

    /// Whether listeners have spare connections to the server, on which it may yet admit a stream.
    pub fn has_spares(&self) -> bool {
        self.state.spares.any()
    }

    /// Says what the predecessors still hold. That counts toward this server's load and cap.
    pub fn set_predecessor_connections(&self, Held { connections, finishing }: Held) {
        self.state.counter.update_handover_counts(|it| {
            it.predecessor = connections.saturating_sub(finishing);
            it.predecessor_finishing = finishing.min(connections);
        });
    }

    /// Says that more connections have gone to the successor. They still count toward this server's cap, so that the
    /// handshakes under way here cannot exceed it.
    pub fn add_successor_connections(&self, more: u32) {
        self.state
            .counter
            .update_handover_counts(|it| it.successor = it.successor.saturating_add(more));
    }

    /// Says how many connections have gone to the successor in all.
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
