//! Any number of listeners, forwarders and observers in one process, and replacing them under their connections.
//!
//! An upgrade hands every role over to another process. A reload hands the changed ones over to this process, by the
//! same messages on a socket pair.

mod connections;
mod control;
mod error;
mod handover;
mod monitor;
mod name;
mod role;
mod sockets;

use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use futures_util::StreamExt;
use futures_util::future::{OptionFuture, try_join};
use futures_util::stream::FuturesUnordered;
use tokio::task::JoinError;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use zklb_log::{info, plural};

pub use self::connections::inspect;
pub use self::control::Successor;
use self::control::{Claim, ControlSocket};
pub use self::error::{AgentError, HandoverError};
use self::handover::channel::Channel;
use self::handover::message::SocketUse;
use self::handover::predecessor::{Request, hand_over};
use self::handover::successor::{Offer, start_roles};
pub use self::monitor::{Monitor, NotReady};
pub use self::name::{Kind, RoleName};
use self::role::{Environment, Role};
pub use self::role::{RoleSpec, Sidecar};
use self::sockets::Sockets;
use crate::error::Error;
pub use crate::relay::history::LiveConnection;
use crate::relay::settings::Relaying;
pub use crate::relay::threads::Inspection;
use crate::relay::threads::RelayThreads;

type Task = AbortOnDropHandle<()>;

/// What an agent has once, for all its roles.
#[derive(Debug, Default)]
pub struct Settings {
    /// Only its number of threads counts.
    pub relaying: Relaying,
    /// The Unix socket at which it takes over from a predecessor, and waits for a successor.
    pub control: Option<PathBuf>,
    /// Where it has a socket for its metrics and readiness.
    pub admin: Option<SocketAddr>,
    /// Whether each role's metrics and readiness carry its address.
    pub labels_roles: bool,
    /// Sockets that a service manager has opened, to use in place of new ones.
    pub activated: Vec<TcpListener>,
}

/// How many roles a reload has left alone, started, replaced and stopped.
#[derive(Debug)]
pub struct Changes {
    unchanged: usize,
    added: usize,
    changed: usize,
    removed: usize,
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { unchanged, added, changed, removed } = self;
        write!(f, "{added} added, {changed} changed, {removed} removed, {unchanged} unchanged")
    }
}

/// Runs roles. Dropping it resets their streams.
pub struct Agent {
    roles: Vec<Arc<Role>>,
    /// Those of the roles, also of the ones that are draining or retired.
    tasks: FuturesUnordered<Task>,
    environment: Environment,
    control: Option<ControlSocket>,
    admin: Option<TcpListener>,
    activated: Vec<Arc<TcpListener>>,
    monitor: Monitor,
}

impl Agent {
    /// Starts the roles, with the sockets and streams of any process at the control socket. If this fails, that
    /// process goes on as it was.
    pub async fn start(settings: Settings, specs: Vec<RoleSpec>) -> Result<Self, AgentError> {
        let Settings { relaying, control, admin, labels_roles, activated } = settings;
        let mut sockets = Sockets::from_service_manager(activated);
        let mut own = None;
        let mut offer = None;
        match OptionFuture::from(control.as_deref().map(control::claim)).await.transpose()? {
            Some(Claim::Vacant(socket)) => own = Some(socket),
            Some(Claim::Taken(channel)) => offer = Some(Offer::ask(channel, &mut sockets).await?),
            None => {}
        }
        let admin = match admin {
            None => None,
            Some(address) => Some(
                (sockets.listen(address, Some(SocketUse::Admin)).await)
                    .map_err(|cause| AgentError::Listen { flag: "--admin", address, cause })?,
            ),
        };
        let inherited = control.zip(sockets.take_control()).map(ControlSocket::inherit);
        let mut control = own.or(inherited.transpose()?);
        let environment = Environment {
            threads: RelayThreads::start(relaying.threads).map_err(Error::Threads)?,
            stop: CancellationToken::new(),
            is_monitored: admin.is_some(),
            admin: admin.as_ref().and_then(|socket| socket.local_addr().ok()),
            names_roles: labels_roles,
        };
        let started = start_roles(specs, &environment, &mut sockets, offer).await?;
        if let Some((pid, streams)) = started.taken_over {
            info!("took over {} from process {pid}", plural(streams, "stream"));
        }
        control.iter_mut().for_each(|socket| socket.set_owned(true));
        let monitor = Monitor::new(labels_roles);
        monitor.show(&started.roles);
        Ok(Self {
            roles: started.roles,
            tasks: started.tasks.into_iter().collect(),
            environment,
            control,
            admin,
            activated: sockets.into_activated(),
            monitor,
        })
    }

    /// The metrics and readiness of its roles, whichever those are at the time.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// The socket to serve those on, if it has one.
    pub fn admin_socket(&self) -> io::Result<Option<tokio::net::TcpListener>> {
        let socket = self.admin.as_ref().map(TcpListener::try_clone).transpose()?;
        socket.map(tokio::net::TcpListener::from_std).transpose()
    }

    /// Has `specs` be its roles. If this fails, nothing has changed. It takes 10 s at most, and must not be cancelled.
    pub async fn reload(&mut self, mut specs: Vec<RoleSpec>) -> Result<Changes, AgentError> {
        let mut kept = Vec::new();
        let mut outgoing = Vec::new();
        for role in &self.roles {
            match specs.iter().position(|spec| role.is_as(spec)) {
                Some(index) => kept.push((role.clone(), specs.remove(index))),
                None => outgoing.push(role.clone()),
            }
        }
        let (near, far) = Channel::pair().map_err(HandoverError::from)?;
        let mut sockets = Sockets::with_activated(self.activated.clone());
        let give = async { Ok(hand_over(Request::read(near).await, &outgoing, Vec::new()).await?) };
        let take = async {
            let mut offer = Offer::ask(far, &mut sockets).await?;
            offer.is_own = true;
            start_roles(specs, &self.environment, &mut sockets, Some(offer)).await
        };
        let (started, handed) = try_join(take, give).await?;
        let changes = Changes {
            unchanged: kept.len(),
            added: started.roles.len() - handed.roles,
            changed: handed.roles,
            removed: outgoing.len() - handed.roles,
        };
        self.roles = kept.into_iter().map(|(role, _)| role).chain(started.roles).collect();
        self.tasks.extend(started.tasks.into_iter().chain([handed.task]));
        self.monitor.show(&self.roles);
        Ok(changes)
    }

    /// Has each role read its TLS files again, and returns how that went for those that have any.
    pub async fn reload_tls(&self) -> Vec<Result<(), zklb_net::tls::TlsError>> {
        let reloads = Vec::from_iter(self.roles.iter().filter_map(|role| role.reload_tls.clone()));
        let reload_all = move || reloads.iter().map(|reload| reload()).collect();
        tokio::task::spawn_blocking(reload_all).await.unwrap_or_default()
    }

    /// Answers operators until a process wants to take over. Fails if a role panics. Safe to cancel.
    pub async fn next_successor(&mut self) -> Result<Successor, JoinError> {
        loop {
            let relays = &self.environment.threads.inboxes;
            let next =
                OptionFuture::from(self.control.as_mut().map(|it| it.next_successor(relays)));
            tokio::select! {
                Some(successor) = next => return Ok(successor),
                Some(ended) = self.tasks.next() => ended?,
                else => std::future::pending().await,
            }
        }
    }

    /// Gives `successor` its sockets and streams, and returns how many streams those were. What is left to do then is
    /// to wait until it has [ended](Self::ended). If this fails or is cancelled, it goes on as it was.
    pub async fn hand_over(&mut self, successor: Successor) -> Result<usize, HandoverError> {
        let control = self.control.iter().map(|socket| (SocketUse::Control, socket.as_fd()));
        let admin = self.admin.iter().map(|socket| (SocketUse::Admin, socket.as_fd()));
        let activated = self.activated.iter().map(|socket| (SocketUse::Activated, socket.as_fd()));
        let sockets = control.chain(admin).chain(activated).collect();
        let handed = hand_over(successor.request, &self.roles, sockets).await?;
        self.tasks.push(handed.task);
        self.control.take().into_iter().for_each(|mut socket| socket.set_owned(false));
        (self.admin, self.activated) = Default::default();
        Ok(handed.streams)
    }

    /// Has every role drain. A process that comes to the control socket from now on starts afresh.
    pub fn stop(&mut self) {
        self.control = None;
        self.environment.stop.cancel();
    }

    /// Waits until every role has drained or been handed over. Fails if one panics. Safe to cancel.
    pub async fn ended(&mut self) -> Result<(), JoinError> {
        while self.tasks.next().await.transpose()?.is_some() {}
        Ok(())
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent").field("roles", &self.roles.len()).finish_non_exhaustive()
    }
}
