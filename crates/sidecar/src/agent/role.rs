//! One listener, forwarder or observer of an agent, behind the few operations that a hand-over takes.

mod start;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Weak;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use zklb_server::extension::{ServerHandle, Stage};

pub(super) use self::start::RoleContext;
use super::handover::message::OfferedServer;
use super::name::RoleName;
use super::spec::{ReloadTls, RoleSpec};
use crate::agent_check::Responder;
use crate::forwarder::streams::Streams;
use crate::listener;
use crate::relay::jobs::{Batch, Jobs};
use crate::relay::saved::SavedStream;

pub(super) enum RoleMonitor {
    Client(zklb_client::Monitor),
    Server(zklb_server::Monitor),
}

enum Handle {
    /// The number is that of the connections which the predecessor still holds.
    Listener(listener::handover::Handover, AtomicU32),
    Forwarder(ServerHandle, Streams),
    Observer(ServerHandle),
}

pub(super) struct Role {
    pub(super) name: RoleName,
    /// Where clients connect.
    pub(super) address: String,
    pub(super) is_ha: bool,
    pub(super) monitor: Option<RoleMonitor>,
    pub(super) reload_tls: Option<ReloadTls>,
    /// Cancelling this makes the role drain.
    pub(super) stop: CancellationToken,
    /// Cancelling this ends the role at once. It is also cancelled when the role has ended by itself.
    pub(super) end: CancellationToken,
    fingerprint: BTreeMap<String, String>,
    handle: Handle,
    agent_check: Weak<TcpListener>,
    responder: Responder,
}

impl Role {
    pub(super) fn has_config_of(&self, spec: &RoleSpec) -> bool {
        self.name == spec.name() && self.fingerprint == spec.fingerprint
    }

    pub(super) fn server(&self) -> Option<&ServerHandle> {
        match &self.handle {
            Handle::Listener(..) => None,
            Handle::Forwarder(server, _) | Handle::Observer(server) => Some(server),
        }
    }

    fn jobs(&self) -> Option<&Jobs> {
        match &self.handle {
            Handle::Listener(listener, _) => Some(&listener.jobs),
            Handle::Forwarder(_, streams) => Some(&streams.jobs),
            Handle::Observer(_) => None,
        }
    }

    pub(super) fn offered_server(&self) -> Option<OfferedServer> {
        self.server().map(|server| OfferedServer::new(server, self.responder.unseen()))
    }

    pub(super) fn set_stage(&self, stage: Stage) {
        match &self.handle {
            Handle::Listener(listener, _) => _ = listener.stage.send_replace(stage),
            Handle::Forwarder(server, _) | Handle::Observer(server) => server.set_stage(stage),
        }
    }

    /// Duplicates the role's listening socket, if that is open.
    pub(super) fn port(&self) -> Option<io::Result<OwnedFd>> {
        Some(match &self.handle {
            Handle::Listener(listener, _) => listener.port.upgrade()?.as_fd().try_clone_to_owned(),
            Handle::Forwarder(server, _) => server.listener()?.as_fd().try_clone_to_owned(),
            Handle::Observer(_) => return None,
        })
    }

    /// Duplicates the role's socket for agent-checks, if it has one.
    pub(super) fn agent_check(&self) -> Option<io::Result<OwnedFd>> {
        Some(self.agent_check.upgrade()?.as_fd().try_clone_to_owned())
    }

    /// Waits until a listener has read its servers from ZooKeeper, or a server its live settings.
    pub(super) async fn informed(&self) {
        match &self.handle {
            Handle::Listener(listener, _) => listener.connector.informed().await,
            Handle::Forwarder(server, _) | Handle::Observer(server) => {
                server.settings_loaded().await
            }
        }
    }

    /// The role's own connections, plus those that its predecessor still holds.
    pub(super) fn connections(&self) -> u32 {
        match &self.handle {
            Handle::Listener(listener, left_behind) => {
                listener.connections().saturating_add(left_behind.load(Ordering::Relaxed))
            }
            Handle::Forwarder(server, _) | Handle::Observer(server) => server.connections(),
        }
    }

    pub(super) fn set_left_behind(&self, connections: u32) {
        match &self.handle {
            Handle::Listener(_, left_behind) => left_behind.store(connections, Ordering::Relaxed),
            Handle::Forwarder(server, _) => server.set_predecessor_connections(connections),
            Handle::Observer(_) => {}
        }
    }

    /// Stops relaying the role's streams, and returns them in batches for a successor.
    pub(super) async fn suspend(&self, batch_size: usize) -> Vec<Batch> {
        match self.jobs() {
            Some(jobs) => jobs.suspend(batch_size).await,
            None => Vec::new(),
        }
    }

    /// Starts to relay the streams that a predecessor has handed over.
    pub(super) fn adopt(&self, streams: Vec<([OwnedFd; 2], SavedStream)>) {
        let adopt = |(sockets, saved)| match &self.handle {
            Handle::Listener(listener, _) => listener.adopt(sockets, saved),
            Handle::Forwarder(server, streams) => Some(streams.adopt(server, sockets, saved)),
            Handle::Observer(_) => None,
        };
        let adopted = streams.into_iter().filter_map(adopt).collect();
        if let Some(jobs) = self.jobs() {
            jobs.start_all(adopted);
        }
    }
}
