//! Starting a role, as far as it can go without anyone noticing.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use zklb_server::{BindError, Identity, Stage};

use super::{Handle, Role, RoleMonitor, RoleSpec, Sidecar};
use crate::Observer;
use crate::agent::Task;
use crate::agent::error::AgentError;
use crate::agent::handover::message::SocketUse;
use crate::agent::name::RoleName;
use crate::agent::sockets::Sockets;
use crate::error::Error;
use crate::relay::threads::RelayThreads;

/// What all of an agent's roles share.
pub(in crate::agent) struct Environment {
    pub(in crate::agent) threads: Arc<RelayThreads>,
    pub(in crate::agent) stop: CancellationToken,
    /// Without a monitor, a role counts nothing.
    pub(in crate::agent) is_monitored: bool,
    /// What the admin port is bound to.
    pub(in crate::agent) admin: Option<SocketAddr>,
    pub(in crate::agent) names_roles: bool,
}

impl Environment {
    /// `error`, with the role that it is about if there can be several.
    pub(in crate::agent) fn blame(&self, role: &RoleName, error: AgentError) -> AgentError {
        if self.names_roles { AgentError::Role(role.clone().into(), error.into()) } else { error }
    }
}

impl Role {
    /// It is left in [`Stage::Preparing`]. `port` is the predecessor's socket that stands for a port of 0.
    pub(in crate::agent) async fn start(
        spec: RoleSpec,
        environment: &Environment,
        (sockets, port): (&mut Sockets, Option<SocketUse>),
        predecessor: Option<Identity>,
    ) -> Result<(Arc<Self>, Task), AgentError> {
        let (name, is_ha, threads) = (spec.name(), spec.is_ha(), environment.threads.clone());
        let RoleSpec { sidecar, reload_tls, settings, .. } = spec;
        let (stop, end) = (environment.stop.child_token(), CancellationToken::new());
        let (stopped, is_monitored) = (stop.clone().cancelled_owned(), environment.is_monitored);
        let admin = environment.admin;
        let (address, monitor, handle, serve) = match sidecar {
            Sidecar::Listener(listener, client, address) => {
                let socket = listen(sockets, address, port).await?;
                let listener =
                    listener.on(client.admin(admin), socket, threads, Stage::Preparing)?;
                (
                    listener.local_addr().to_string(),
                    is_monitored.then(|| RoleMonitor::Client(listener.monitor())),
                    Handle::Listener(listener.handover(), 0.into()),
                    listener.serve(stopped).boxed(),
                )
            }
            Sidecar::Forwarder(forwarder, server, number) => {
                let address = server.listening_address(number).await;
                if forwarder.is_plain() && sockets.is_activated(address) {
                    return Err(AgentError::Activated(address));
                }
                let socket =
                    tokio::net::TcpListener::from_std(listen(sockets, address, port).await?);
                let socket = socket.map_err(|cause| Error::from(BindError::Listener(cause)))?;
                let forwarder =
                    forwarder.on(server.admin(admin).staged(predecessor), socket, threads)?;
                (
                    forwarder.local_addr().to_string(),
                    is_monitored.then(|| RoleMonitor::Server(forwarder.monitor())),
                    Handle::Forwarder(forwarder.handover.clone(), forwarder.streams.clone()),
                    forwarder.serve(stopped).boxed(),
                )
            }
            Sidecar::Observer(check, server, program) => {
                let observer = Observer::new(program, server.admin(admin).staged(predecessor))
                    .await?
                    .check(check);
                (
                    name.program.clone(),
                    is_monitored.then(|| RoleMonitor::Server(observer.monitor())),
                    Handle::Observer(observer.handover()),
                    observer.serve(stopped).boxed(),
                )
            }
        };
        let ending = end.clone().drop_guard();
        let task = tokio::spawn(async move { _ = ending.token().run_until_cancelled(serve).await });
        let role = Self { name, address, is_ha, monitor, reload_tls, stop, end, settings, handle };
        Ok((role.into(), AbortOnDropHandle::new(task)))
    }
}

async fn listen(
    sockets: &mut Sockets,
    address: SocketAddr,
    port: Option<SocketUse>,
) -> Result<TcpListener, Error> {
    Ok(sockets.listen(address, port).await.map_err(|cause| BindError::Listen { address, cause })?)
}
