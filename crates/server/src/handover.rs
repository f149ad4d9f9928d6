//! What an agent needs of a server in order to put another in its place.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use zklb_net::sys::TcpListener;
use zklb_registry::Protocol;

use crate::admission::pending::PendingHandshakes;
use crate::builder::{Builder, Forwarding};
use crate::error::BindError;
use crate::presence::address::listening_address;
use crate::rebalance::agent_check;
use crate::stage::{Identity, Stage};
use crate::state::State;

// For `zklb-sidecar`, whose servers can take over each other's sockets.
#[doc(hidden)]
impl Builder {
    /// Has the server wait in [`Stage::Preparing`], and then be the same server as any `predecessor`.
    pub fn staged(mut self, predecessor: Option<Identity>) -> Self {
        self.first_stage = Stage::Preparing;
        self.predecessor = predecessor;
        self
    }

    /// Whether it is an active/standby server, whose streams and record end with its term and cannot be passed on.
    pub fn is_ha(&self) -> bool {
        self.ha
    }

    /// The address that it has been told to listen on.
    pub fn chosen_ip(&self) -> Option<IpAddr> {
        self.ip
    }

    /// Makes these the settings of a forwarder, and returns where that is to listen. Fails if they do not go together,
    /// or if it would be open to other hosts with nothing to say which.
    pub async fn prepare_forwarder(
        &mut self,
        forwarding: Forwarding,
        port: u16,
    ) -> Result<SocketAddr, BindError> {
        let is_followed = self.stream_protocol.is_some();
        self.protocol = if forwarding.is_plain { Protocol::Tcp } else { Protocol::Stream };
        self.rebalances_streams |= forwarding.resets;
        self.movable = self.rebalances_streams || is_followed;
        let resets = self.rebalances_streams && !is_followed;
        self.forwarding = Some(Forwarding { resets, ..forwarding });
        self.vet()?;
        let address = listening_address(self, port).await;
        self.vet_exposure(address).map(|()| address)
    }
}

/// A handle that takes a server through its [stages](Stage).
#[derive(Clone, Debug)]
pub struct Handover {
    pub(crate) state: Arc<State>,
    pub(crate) pending: Arc<PendingHandshakes>,
}

impl Handover {
    /// Moves on to `stage`.
    pub fn set_stage(&self, stage: Stage) {
        self.state.direct(|directives| directives.stage = stage);
    }

    /// Says that it is about to stop for good, so that its program is not kept as a last resort meanwhile.
    pub fn set_removed(&self) {
        self.state.is_removed.store(true, Ordering::Relaxed);
    }

    /// What its successor must know.
    pub fn identity(&self) -> Identity {
        Identity {
            id: self.state.znode.clone(),
            age: self.state.inherited_age().saturating_add(self.state.started.elapsed()),
            is_up: !self.state.counter.status().is_down(),
            unseen: self.state.steering.lock().unseen.round() as u32,
        }
    }

    /// Answers HAProxy's agent-check on `listener`, in those stages in which the server is the incumbent.
    pub async fn answer_agent_checks(&self, listener: &TcpListener) -> Infallible {
        agent_check::run(&self.state, listener).await
    }

    /// Its listening socket, while that is open.
    pub fn port(&self) -> Option<Arc<TcpListener>> {
        self.state.port.lock().upgrade()
    }

    /// Waits until it has read its settings and any drain order.
    pub async fn informed(&self) {
        if self.state.registry.is_some() {
            let _ = self.state.counter.subscribe().wait_for(|now| now.address.is_some()).await;
        }
    }

    /// Waits until its program has passed a check, if its predecessor's had.
    pub async fn as_well_as_predecessor(&self) {
        if self.state.config.predecessor.as_ref().is_some_and(|it| it.is_up) {
            let _ = self.state.counter.subscribe().wait_for(|now| !now.is_down()).await;
        }
    }

    /// Waits until the predecessor can go without the record going too.
    pub async fn record_replaced(&self) {
        if self.state.registry.is_some() {
            tokio::select! {
                () = self.state.has_replaced_record.cancelled() => {}
                () = self.state.until_stage(|stage| stage == Stage::Replaced) => {}
            }
        }
    }

    /// The connections that it or its predecessor has, admitted or not. An observed program's are not among them.
    pub fn connections(&self) -> u32 {
        // In this order, a connection that is just being admitted can count twice, but is never missed.
        let pending = self.pending.len() as u32;
        let status = self.state.counter.status();
        let counted = status.count.connections.saturating_sub(status.elsewhere.successor);
        if self.state.config.is_external { 0 } else { counted.saturating_add(pending) }
    }

    /// The predecessor still has this many connections, which count toward the cap.
    pub fn set_left_behind(&self, connections: u32) {
        self.state.counter.set_elsewhere(|it| it.predecessor = connections);
    }

    /// This many have gone to the successor, and still count toward the cap for the handshakes that are under way.
    pub fn set_passed_on(&self, connections: u32) {
        self.state.counter.set_elsewhere(|it| it.successor = connections);
    }
}
