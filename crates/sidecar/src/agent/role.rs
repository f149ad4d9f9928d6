//! One listener, forwarder or observer of an agent, behind the few operations that a hand-over takes.

mod start;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use zklb_server::extension::{Held, ServerHandle, Stage};

pub(super) use self::start::RoleContext;
use super::handover::message::{OfferedListener, OfferedServer};
use super::name::RoleName;
use super::spec::{ReloadTls, RoleSpec};
use crate::agent_check::Responder;
use crate::forwarder::streams::Streams;
use crate::health::checker::HealthHistory;
use crate::listener;
use crate::relay::batches::{Batches, SavedStreams};
use crate::relay::jobs::Jobs;

pub(super) enum RoleMonitor {
    Client(zklb_client::Monitor),
    Server(zklb_server::Monitor),
}

enum Handle {
    Listener(listener::handover::Handover),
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
    health: Arc<Mutex<HealthHistory>>,
    /// The connections that its predecessors still hold.
    left_behind: Mutex<Held>,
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
            Handle::Listener(listener) => Some(&listener.jobs),
            Handle::Forwarder(_, streams) => Some(&streams.jobs),
            Handle::Observer(_) => None,
        }
    }

    pub(super) fn offered_server(&self) -> Option<OfferedServer> {
        self.server().map(|server| {
            OfferedServer::new(server, self.responder.unseen(), self.health.lock().clone())
        })
    }

    pub(super) fn offered_listener(&self) -> Option<OfferedListener> {
        let Handle::Listener(listener) = &self.handle else { return None };
        Some(OfferedListener::new(listener.connector.folder(), listener.connector.recollections()))
    }

    /// Takes on what a predecessor knew of its servers, if they are this listener's servers too.
    pub(super) fn recall(&self, offered: &OfferedListener) {
        if let Handle::Listener(listener) = &self.handle
            && listener.connector.folder() == offered.folder
        {
            listener.connector.recall(offered.recollections());
        }
    }

    pub(super) fn set_stage(&self, stage: Stage) {
        match &self.handle {
            Handle::Listener(listener) => _ = listener.stage.send_replace(stage),
            Handle::Forwarder(server, _) | Handle::Observer(server) => server.set_stage(stage),
        }
    }

    /// Duplicates the role's listening socket, if that is open.
    pub(super) fn port(&self) -> Option<io::Result<OwnedFd>> {
        Some(match &self.handle {
            Handle::Listener(listener) => listener.port.upgrade()?.as_fd().try_clone_to_owned(),
            Handle::Forwarder(server, _) => server.listener()?.as_fd().try_clone_to_owned(),
            Handle::Observer(_) => return None,
        })
    }

    /// Whether the role still has its port, or a listener's spare connection.
    pub(super) fn may_admit(&self) -> bool {
        self.port().is_some() || self.server().is_some_and(ServerHandle::has_spares)
    }

    /// Duplicates the role's socket for agent-checks, if it has one.
    pub(super) fn agent_check(&self) -> Option<io::Result<OwnedFd>> {
        Some(self.agent_check.upgrade()?.as_fd().try_clone_to_owned())
    }

    /// Waits until a listener has read its servers from ZooKeeper, or a server its live settings.
    pub(super) async fn informed(&self) {
        match &self.handle {
            Handle::Listener(listener) => listener.informed().await,
            Handle::Forwarder(server, _) | Handle::Observer(server) => {
                server.settings_loaded().await
            }
        }
    }

    /// The role's own connections, plus those that its predecessors still hold.
    pub(super) fn held(&self) -> Held {
        match &self.handle {
            Handle::Listener(listener) => {
                Held { connections: listener.connections(), finishing: 0 }.with(self.left_behind())
            }
            Handle::Forwarder(server, _) | Handle::Observer(server) => server.held(),
        }
    }

    /// The connections that the role holds itself.
    pub(super) fn own_connections(&self) -> u32 {
        self.held().without(self.left_behind()).connections
    }

    pub(super) fn left_behind(&self) -> Held {
        *self.left_behind.lock()
    }

    /// Takes in that one predecessor, which held `before`, now holds `after`.
    pub(super) fn change_left_behind(&self, before: Held, after: Held) {
        let mut left_behind = self.left_behind.lock();
        *left_behind = left_behind.without(before).with(after);
        if let Handle::Forwarder(server, _) = &self.handle {
            server.set_predecessor_connections(*left_behind);
        }
    }

    /// A pass over the role's streams that suspends them for a successor, unless it has none.
    pub(super) fn batches(&self, size: usize) -> Option<Batches> {
        let jobs = self.jobs().filter(|_| self.held().connections > 0)?;
        Some(Batches::new(jobs.clone(), size))
    }

    /// Starts to relay the streams that a predecessor has handed over.
    pub(super) fn adopt(&self, streams: SavedStreams) {
        let adopt = |(sockets, saved)| match &self.handle {
            Handle::Listener(listener) => listener.adopt(sockets, saved),
            Handle::Forwarder(server, streams) => Some(streams.adopt(server, sockets, saved)),
            Handle::Observer(_) => None,
        };
        let adopted = streams.into_iter().filter_map(adopt).collect();
        if let Some(jobs) = self.jobs() {
            jobs.start_all(adopted);
        }
    }
}
