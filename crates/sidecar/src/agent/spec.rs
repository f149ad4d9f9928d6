//! The description of a role that has yet to start.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use zklb_net::tls::TlsError;
use zklb_registry::Address;

use super::name::{RoleKind, RoleName};
use crate::error::Error;
use crate::{Check, ForwarderBuilder, ListenerBuilder};

/// A function that reads a role's TLS files again. It may block.
pub type ReloadTls = Arc<dyn Fn() -> Result<(), TlsError> + Send + Sync>;

/// A sidecar that has yet to start: the same arguments that would start it outside an agent.
#[derive(Debug)]
#[non_exhaustive]
pub enum Sidecar {
    /// A [`Listener`](crate::Listener).
    Listener {
        /// The listener's own settings.
        listener: ListenerBuilder,
        /// How it finds and picks servers.
        client: zklb_client::Builder,
        /// Where it accepts clients.
        address: SocketAddr,
    },
    /// A [`Forwarder`](crate::Forwarder).
    Forwarder {
        /// The forwarder's own settings, which include its program.
        forwarder: ForwarderBuilder,
        /// How it registers, and whom it admits.
        server: zklb_server::Builder,
        /// The port on which it accepts connections.
        port: u16,
    },
    /// An [`Observer`](crate::Observer).
    Observer {
        /// The program's health check.
        check: Check,
        /// How it registers the program.
        server: zklb_server::Builder,
        /// Where the program listens.
        program: Address,
    },
}

/// A sidecar, with what an [`Agent`](super::Agent) needs to know to run it as a role.
#[non_exhaustive]
pub struct RoleSpec {
    /// The name of the service. It is empty for a listener with a fixed list of servers.
    pub service: String,
    /// The sidecar to run.
    pub sidecar: Sidecar,
    /// Where a forwarder or an observer answers HAProxy's agent-check.
    pub agent_check: Option<SocketAddr>,
    /// What [`Agent::reload_tls`](super::Agent::reload_tls) calls for this role.
    pub reload_tls: Option<ReloadTls>,
    /// The role's settings as keys and values, since builders cannot be compared. A reload leaves a role alone if its
    /// name and its fingerprint are unchanged.
    pub fingerprint: BTreeMap<String, String>,
}

impl RoleSpec {
    /// A role with no agent-check, no TLS files and an empty fingerprint.
    pub fn new(service: impl Into<String>, sidecar: Sidecar) -> Self {
        let service = service.into();
        Self { service, sidecar, agent_check: None, reload_tls: None, fingerprint: BTreeMap::new() }
    }

    /// The name by which logs refer to the role, and by which a hand-over finds its predecessor.
    pub fn name(&self) -> RoleName {
        let (kind, listens_on, program) = match &self.sidecar {
            Sidecar::Listener { address, .. } => {
                (RoleKind::Listener, address.to_string(), String::new())
            }
            Sidecar::Forwarder { forwarder, port, .. } => {
                (RoleKind::Forwarder, port.to_string(), forwarder.program().to_string())
            }
            Sidecar::Observer { program, .. } => {
                (RoleKind::Observer, program.to_string(), program.to_string())
            }
        };
        RoleName { kind, service: self.service.clone(), listens_on, program }
    }

    /// Fails if the role would refuse to start on this machine. No port is opened.
    pub async fn validate(&self) -> Result<(), Error> {
        match &self.sidecar {
            Sidecar::Forwarder { forwarder, server, port } => {
                forwarder.prepare(server.clone(), *port).await.map(drop)
            }
            Sidecar::Listener { listener, .. } => listener.validate(&self.service).await,
            Sidecar::Observer { check, .. } => check.validate().await,
        }
    }

    /// Whether the role is a server whose clients send no hello, so that it cannot refuse those of another service.
    pub(super) fn is_plain_server(&self) -> bool {
        match &self.sidecar {
            Sidecar::Listener { .. } => false,
            Sidecar::Forwarder { forwarder, .. } => forwarder.is_plain(),
            Sidecar::Observer { .. } => true,
        }
    }

    pub(super) fn is_ha(&self) -> bool {
        matches!(&self.sidecar, Sidecar::Forwarder { server, .. } if server.is_ha())
    }
}

/// Leaves out the fingerprint, whose values may be secrets.
impl fmt::Debug for RoleSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RoleSpec").field("name", &self.name()).finish_non_exhaustive()
    }
}
