//! One listener, forwarder or observer of an agent, behind the few operations that a hand-over takes.

mod start;

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use zklb_net::tls::TlsError;
use zklb_registry::Address;
use zklb_server::{Identity, Stage};

pub(super) use self::start::Environment;
use super::name::{Kind, RoleName};
use crate::error::Error;
use crate::forwarder::streams::Streams;
use crate::relay::jobs::{Batch, Jobs};
use crate::relay::saved::SavedStream;
use crate::{Check, ForwarderBuilder, ListenerBuilder, listener};

type ReloadTls = Arc<dyn Fn() -> Result<(), TlsError> + Send + Sync>;

/// A sidecar's settings.
#[derive(Debug)]
pub enum Sidecar {
    /// With its address.
    Listener(ListenerBuilder, zklb_client::Builder, SocketAddr),
    /// With its port.
    Forwarder(ForwarderBuilder, zklb_server::Builder, u16),
    /// With its program.
    Observer(Check, zklb_server::Builder, Address),
}

/// A role that has yet to start.
pub struct RoleSpec {
    /// Its service's name, or nothing for a fixed list of servers.
    pub service: String,
    /// What it runs.
    pub sidecar: Sidecar,
    /// Where a forwarder or an observer answers HAProxy's agent-check.
    pub agent_check: Option<SocketAddr>,
    /// Reads its TLS files again, if it has any.
    pub reload_tls: Option<ReloadTls>,
    /// Its settings as text. A reload leaves a role alone if these are the same.
    pub settings: BTreeMap<String, String>,
}

impl RoleSpec {
    /// What an operator knows it by.
    pub fn name(&self) -> RoleName {
        let (kind, entrance, program) = match &self.sidecar {
            Sidecar::Listener(.., address) => (Kind::Listener, address.to_string(), String::new()),
            Sidecar::Forwarder(forwarder, _, port) => {
                (Kind::Forwarder, port.to_string(), forwarder.program().to_string())
            }
            Sidecar::Observer(.., program) => {
                (Kind::Observer, program.to_string(), program.to_string())
            }
        };
        RoleName { kind, service: self.service.clone(), entrance, program }
    }

    /// The ports that it listens on, each with its IP address if that is known before it starts.
    pub fn ports(&self) -> Vec<(Option<IpAddr>, u16)> {
        let split = |address: SocketAddr| (Some(address.ip()), address.port());
        let entrance = match &self.sidecar {
            Sidecar::Listener(.., address) => Some(split(*address)),
            Sidecar::Forwarder(_, server, port) => Some((server.chosen_ip(), *port)),
            Sidecar::Observer(..) => None,
        };
        entrance.into_iter().chain(self.agent_check.map(split)).collect()
    }

    /// Fails if it is a forwarder that would refuse to start on this machine. It opens no port.
    pub async fn vet(&self) -> Result<(), Error> {
        if let Sidecar::Forwarder(forwarder, server, port) = &self.sidecar {
            forwarder.prepare(&mut server.clone(), *port).await?;
        }
        Ok(())
    }

    /// Whether it is a server whose clients say no hello, and so are not told of a wrong service.
    pub(super) fn is_plain_server(&self) -> bool {
        match &self.sidecar {
            Sidecar::Listener(..) => false,
            Sidecar::Forwarder(forwarder, ..) => forwarder.is_plain(),
            Sidecar::Observer(..) => true,
        }
    }

    pub(super) fn is_ha(&self) -> bool {
        matches!(&self.sidecar, Sidecar::Forwarder(_, server, _) if server.is_ha())
    }
}

pub(super) enum RoleMonitor {
    Client(zklb_client::Monitor),
    Server(zklb_server::Monitor),
}

enum Handle {
    Listener(listener::handover::Handover, AtomicU32),
    Forwarder(zklb_server::Handover, Streams),
    Observer(zklb_server::Handover),
}

pub(super) struct Role {
    pub(super) name: RoleName,
    /// Where clients connect.
    pub(super) address: String,
    pub(super) is_ha: bool,
    pub(super) monitor: Option<RoleMonitor>,
    pub(super) reload_tls: Option<ReloadTls>,
    /// Has it drain.
    pub(super) stop: CancellationToken,
    /// Ends it at once. Also cancelled when it has ended by itself.
    pub(super) end: CancellationToken,
    settings: BTreeMap<String, String>,
    handle: Handle,
    agent_check: Weak<TcpListener>,
}

impl Role {
    pub(super) fn is_as(&self, spec: &RoleSpec) -> bool {
        self.name == spec.name() && self.settings == spec.settings
    }

    pub(super) fn server(&self) -> Option<&zklb_server::Handover> {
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

    pub(super) fn identity(&self) -> Option<Identity> {
        self.server().map(zklb_server::Handover::identity)
    }

    pub(super) fn set_stage(&self, stage: Stage) {
        match &self.handle {
            Handle::Listener(listener, _) => _ = listener.stage.send_replace(stage),
            Handle::Forwarder(server, _) | Handle::Observer(server) => server.set_stage(stage),
        }
    }

    /// Another descriptor of its listening socket, while it has one.
    pub(super) fn port(&self) -> Option<io::Result<OwnedFd>> {
        Some(match &self.handle {
            Handle::Listener(listener, _) => listener.port.upgrade()?.as_fd().try_clone_to_owned(),
            Handle::Forwarder(server, _) => server.port()?.as_fd().try_clone_to_owned(),
            Handle::Observer(_) => return None,
        })
    }

    /// The same of its socket for agent-checks.
    pub(super) fn agent_check(&self) -> Option<io::Result<OwnedFd>> {
        Some(self.agent_check.upgrade()?.as_fd().try_clone_to_owned())
    }

    /// Waits until it has read what it must from ZooKeeper.
    pub(super) async fn informed(&self) {
        match &self.handle {
            Handle::Listener(listener, _) => listener.connector.informed().await,
            Handle::Forwarder(server, _) | Handle::Observer(server) => server.informed().await,
        }
    }

    /// Its own connections, and those that its predecessor has left.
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
            Handle::Forwarder(server, _) => server.set_left_behind(connections),
            Handle::Observer(_) => {}
        }
    }

    pub(super) async fn suspend(&self, batch_size: usize) -> Vec<Batch> {
        match self.jobs() {
            Some(jobs) => jobs.suspend(batch_size).await,
            None => Vec::new(),
        }
    }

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
