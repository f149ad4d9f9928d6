//! Starting a role up to the point at which it would accept or register, so that a failure is invisible to clients.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;
use zklb_log::info;
use zklb_server::BindError;
use zklb_server::extension::Stage;

use super::{Handle, Role, RoleMonitor};
use crate::Observer;
use crate::agent::Task;
use crate::agent::error::AgentError;
use crate::agent::handover::link::Links;
use crate::agent::handover::message::{OfferedServer, SocketUse};
use crate::agent::name::RoleName;
use crate::agent::sockets::Sockets;
use crate::agent::spec::{RoleSpec, Sidecar};
use crate::agent_check::Responder;
use crate::error::Error;
use crate::relay::threads::RelayThreads;

/// What all of an agent's roles share.
pub(in crate::agent) struct RoleContext {
    pub(in crate::agent) threads: Arc<RelayThreads>,
    pub(in crate::agent) stop: CancellationToken,
    pub(in crate::agent) links: Links,
    /// Whether the roles keep metrics, which they do only if there is an admin port.
    pub(in crate::agent) is_monitored: bool,
    /// What the admin port is bound to.
    pub(in crate::agent) admin: Option<SocketAddr>,
    pub(in crate::agent) labels_roles: bool,
}

impl RoleContext {
    /// Adds the role's name to `error`, if the agent can have several roles.
    pub(in crate::agent) fn name_role(&self, role: &RoleName, error: AgentError) -> AgentError {
        if self.labels_roles { AgentError::Role(role.clone().into(), error.into()) } else { error }
    }
}

impl Role {
    /// Starts the role, and leaves it in [`Stage::Preparing`]. `offered` is its predecessor's index in the offer. Where
    /// the role asks for port 0, it gets that predecessor's socket.
    pub(in crate::agent) async fn start(
        spec: RoleSpec,
        context: &RoleContext,
        sockets: (&mut Sockets, Option<usize>),
        predecessor: Option<(&RoleName, &OfferedServer)>,
    ) -> Result<(Arc<Self>, Task), AgentError> {
        let span = if context.labels_roles { spec.name().span() } else { tracing::Span::none() };
        Self::start_in_span(spec, context, sockets, predecessor).instrument(span).await
    }

    async fn start_in_span(
        spec: RoleSpec,
        context: &RoleContext,
        (sockets, offered): (&mut Sockets, Option<usize>),
        predecessor: Option<(&RoleName, &OfferedServer)>,
    ) -> Result<(Arc<Self>, Task), AgentError> {
        let name = spec.name();
        let responder = Responder::new(predecessor.map_or(0, |(_, server)| server.unseen));
        let of_same_program = predecessor.filter(|(old, _)| old.program == name.program);
        let health = of_same_program.map(|(_, server)| server.health.clone()).unwrap_or_default();
        let health = Arc::new(Mutex::new(health));
        let predecessor = predecessor.map(|(_, server)| server.identity());
        let is_ha = spec.is_ha();
        let threads = context.threads.clone();
        let RoleSpec { sidecar, agent_check, reload_tls, fingerprint, .. } = spec;
        let stop = context.stop.child_token();
        let end = CancellationToken::new();
        let stopped = stop.clone().cancelled_owned();
        let is_monitored = context.is_monitored;
        let admin = context.admin;
        let port = offered.map(SocketUse::Role);
        let checks = agent_check.map(|address| listen_for_checks(sockets, address, offered));
        let checks = OptionFuture::from(checks).await.transpose()?;
        let (address, monitor, handle, serve) = match sidecar {
            Sidecar::Listener { listener, client, address } => {
                listener.validate(&name.service).await?;
                let socket = listen(sockets, address, port).await?;
                let listener =
                    listener.on(client.admin(admin), socket, threads, Stage::Preparing)?;
                (
                    listener.local_addr().to_string(),
                    is_monitored.then(|| RoleMonitor::Client(listener.monitor())),
                    Handle::Listener(listener.handover()),
                    listener.serve(stopped).boxed(),
                )
            }
            Sidecar::Forwarder { forwarder, server, port: number } => {
                let server = server.admin(admin).staged(predecessor);
                let unbound = forwarder.prepare(server, number).await?;
                let address = unbound.address();
                if forwarder.is_plain() && sockets.is_activated(address) {
                    return Err(AgentError::Activated(address));
                }
                let socket =
                    tokio::net::TcpListener::from_std(listen(sockets, address, port).await?);
                let socket = socket.map_err(|cause| Error::from(BindError::Listener(cause)))?;
                let mut forwarder = unbound.on(socket, threads)?;
                forwarder.checker.history = health.clone();
                (
                    forwarder.local_addr().to_string(),
                    is_monitored.then(|| RoleMonitor::Server(forwarder.monitor())),
                    Handle::Forwarder(forwarder.handle(), forwarder.streams()),
                    forwarder.serve(stopped).boxed(),
                )
            }
            Sidecar::Observer { check, server, program } => {
                check.validate().await?;
                let mut observer = Observer::new(program, server.admin(admin).staged(predecessor))
                    .await?
                    .check(check);
                observer.checker.history = health.clone();
                (
                    name.program.clone(),
                    is_monitored.then(|| RoleMonitor::Server(observer.monitor())),
                    Handle::Observer(observer.handle()),
                    observer.serve(stopped).boxed(),
                )
            }
        };
        let agent_check = checks.as_ref().map(Arc::downgrade).unwrap_or_default();
        let ending = end.clone().drop_guard();
        let role = Self {
            name,
            address,
            is_ha,
            monitor,
            reload_tls,
            stop,
            end,
            fingerprint,
            handle,
            agent_check,
            responder: responder.clone(),
            health,
            left_behind: Mutex::default(),
        };
        let checks = role.server().cloned().zip(checks);
        let task = zklb_net::sys::spawn(async move {
            let answer = checks.as_ref().map(|(server, socket)| responder.run(server, socket));
            tokio::select! {
                _ = ending.token().run_until_cancelled(serve) => {}
                Some(never) = OptionFuture::from(answer) => match never {},
            }
        });
        Ok((role.into(), AbortOnDropHandle::new(task)))
    }
}

async fn listen_for_checks(
    sockets: &mut Sockets,
    address: SocketAddr,
    offered: Option<usize>,
) -> Result<Arc<tokio::net::TcpListener>, AgentError> {
    let listen = async {
        let socket = sockets.listen(address, offered.map(SocketUse::AgentCheck)).await?;
        info!(
            "agent-check at {}; HAProxy needs \"balance leastconn\" and \"weight 100\"",
            socket.local_addr()?
        );
        tokio::net::TcpListener::from_std(socket)
    };
    Ok(listen
        .await
        .map_err(|cause| AgentError::Listen { flag: "--agent-check", address, cause })?
        .into())
}

async fn listen(
    sockets: &mut Sockets,
    address: SocketAddr,
    port: Option<SocketUse>,
) -> Result<TcpListener, Error> {
    Ok(sockets.listen(address, port).await.map_err(|cause| BindError::Listen { address, cause })?)
}
