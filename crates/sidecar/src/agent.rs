//! Runs any number of listeners, forwarders and observers in one process, and replaces them without closing their
//! connections. `zklb agent` is built on this module.
//!
//! Each sidecar is a *role* of the [`Agent`], described by a [`RoleSpec`]. The roles share one set of relay threads.
//! In an upgrade, the agent [hands every role over](Agent::hand_over) to a process that has connected to its control
//! socket. In a [reload](Agent::reload), it hands the changed roles over to itself, by the same messages on a socket
//! pair.
//!
//! ```no_run
//! use zklb_sidecar::Listener;
//! use zklb_sidecar::agent::{Agent, AgentSettings, RoleSpec, Sidecar};
//! use zklb_sidecar::client::{Client, Service};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let listener = Sidecar::Listener {
//!     listener: Listener::builder(),
//!     client: Client::builder(Service::new("127.0.0.1:2181", "redis")?),
//!     address: "127.0.0.1:7000".parse()?,
//! };
//! let control = Some("/run/zklb/redis.sock".into());
//! let settings = AgentSettings { control, ..AgentSettings::default() };
//!
//! // This takes over from any earlier copy of the program, and serves until a later copy has taken over.
//! let mut agent = Agent::start(settings, vec![RoleSpec::new("redis", listener)]).await?;
//! loop {
//!     let successor = agent.next_successor().await?;
//!     if agent.hand_over(successor).await.is_ok() {
//!         break;
//!     }
//! }
//! agent.ended().await?;
//! # Ok(()) }
//! ```

mod connections;
mod control;
mod error;
mod handover;
mod monitor;
mod name;
mod role;
mod sockets;
mod spec;

use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroUsize;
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
use self::handover::link::Links;
use self::handover::message::SocketUse;
use self::handover::predecessor::{Recipient, Request, hand_over};
use self::handover::successor::{Offer, start_roles};
pub use self::monitor::{Monitor, NotReady};
pub use self::name::RoleName;
use self::role::{Role, RoleContext};
use self::sockets::Sockets;
pub use self::spec::{ReloadTls, RoleSpec, Sidecar};
use crate::error::Error;
pub use crate::relay::history::LiveConnection;
use crate::relay::settings::Relaying;
pub use crate::relay::threads::Inspection;
use crate::relay::threads::RelayThreads;

type Task = AbortOnDropHandle<()>;

/// The settings that all the roles of an agent share.
#[derive(Debug, Default)]
pub struct AgentSettings {
    /// The number of relay threads. The default is one for each core.
    pub threads: Option<NonZeroUsize>,
    /// The path of the Unix socket at which the agent takes over from a predecessor, and then waits for a successor.
    pub control: Option<PathBuf>,
    /// The address of the [admin socket](Agent::admin_socket). Without one, the roles keep no metrics.
    pub admin: Option<SocketAddr>,
    /// Whether metrics, readiness and errors say which role they are about. Set it if there can be several roles.
    pub labels_roles: bool,
    /// Listening sockets from a service manager such as systemd. A role uses one of these in place of binding its port.
    pub activated: Vec<TcpListener>,
}

/// How many roles a reload has left alone, started, replaced and stopped.
#[derive(Debug)]
#[non_exhaustive]
pub struct Changes {
    /// The roles that were not touched.
    pub unchanged: usize,
    /// The roles that have started afresh.
    pub added: usize,
    /// The roles that have taken the place of a running one.
    pub changed: usize,
    /// The roles that are draining.
    pub removed: usize,
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { unchanged, added, changed, removed } = self;
        write!(f, "{added} added, {changed} changed, {removed} removed, {unchanged} unchanged")
    }
}

/// Runs a set of roles. Dropping the agent resets their streams.
pub struct Agent {
    roles: Vec<Arc<Role>>,
    /// The tasks of all roles, including roles that are draining or have been handed over.
    tasks: FuturesUnordered<Task>,
    context: RoleContext,
    control: Option<ControlSocket>,
    admin: Option<TcpListener>,
    activated: Vec<Arc<TcpListener>>,
    monitor: Monitor,
}

impl Agent {
    /// Starts the roles, with the sockets and streams of any process at the control socket. If this fails, that
    /// process goes on as it was.
    pub async fn start(settings: AgentSettings, specs: Vec<RoleSpec>) -> Result<Self, AgentError> {
        let AgentSettings { threads, control, admin, labels_roles, activated } = settings;
        let mut sockets = Sockets::from_service_manager(activated);
        let mut own = None;
        let mut offer = None;
        match OptionFuture::from(control.as_deref().map(control::claim)).await.transpose()? {
            Some(Claim::Bound(socket)) => own = Some(socket),
            Some(Claim::Connected(channel)) => {
                offer = Some(Offer::ask(channel, &mut sockets).await?)
            }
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
        let relaying = threads.into_iter().fold(Relaying::default(), Relaying::threads);
        let context = RoleContext {
            threads: RelayThreads::start(relaying.threads).map_err(Error::Threads)?,
            stop: CancellationToken::new(),
            links: Links::default(),
            is_monitored: admin.is_some(),
            admin: admin.as_ref().and_then(|socket| socket.local_addr().ok()),
            labels_roles,
        };
        let mut started = start_roles(specs, &context, &mut sockets, offer).await?;
        if let Some((pid, streams)) = started.serve().await {
            info!("took over {} from process {pid}", plural(streams, "stream"));
        }
        control.iter_mut().for_each(|socket| socket.set_owned(true));
        let monitor = Monitor::new(labels_roles);
        monitor.set_roles(&started.roles);
        Ok(Self {
            roles: started.roles,
            tasks: started.tasks.into_iter().collect(),
            context,
            control,
            admin,
            activated: sockets.into_activated(),
            monitor,
        })
    }

    /// A handle on the metrics and readiness of the roles. It follows reloads.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// The socket at [`AgentSettings::admin`], on which the caller serves the [`Monitor`]. It passes to a successor.
    pub fn admin_socket(&self) -> io::Result<Option<tokio::net::TcpListener>> {
        let socket = self.admin.as_ref().map(TcpListener::try_clone).transpose()?;
        socket.map(tokio::net::TcpListener::from_std).transpose()
    }

    /// Replaces the roles by `specs`: equal roles are left alone, changed ones are handed over, and missing ones drain.
    /// If this fails, nothing has changed. It takes 10 s at most and the time to pass the streams, and must
    /// not be cancelled.
    pub async fn reload(&mut self, mut specs: Vec<RoleSpec>) -> Result<Changes, AgentError> {
        let mut kept = Vec::new();
        let mut outgoing = Vec::new();
        for role in &self.roles {
            match specs.iter().position(|spec| role.has_config_of(spec)) {
                Some(index) => kept.push((role.clone(), specs.remove(index))),
                None => outgoing.push(role.clone()),
            }
        }
        let (predecessor_end, successor_end) = Channel::pair().map_err(HandoverError::from)?;
        let mut sockets = Sockets::with_activated(self.activated.clone());
        let give = async {
            let request = Request::read(predecessor_end).await;
            Ok(hand_over(request, &outgoing, Recipient::Reload).await?)
        };
        let take = async {
            let mut offer = Offer::ask(successor_end, &mut sockets).await?;
            offer.is_reload = true;
            start_roles(specs, &self.context, &mut sockets, Some(offer)).await
        };
        let (mut started, handed) = try_join(take, give).await?;
        let pair = |(index, new): (usize, _)| Some((outgoing.get(index)?.clone(), new));
        self.context
            .links
            .replace_roles(&Vec::from_iter(started.replacements.drain(..).filter_map(pair)));
        // Only now do the new roles count all that earlier ones still hold, which their first record must include.
        started.serve().await;
        let changes = Changes {
            unchanged: kept.len(),
            added: started.roles.len() - handed.roles,
            changed: handed.roles,
            removed: outgoing.len() - handed.roles,
        };
        self.roles = kept.into_iter().map(|(role, _)| role).chain(started.roles).collect();
        self.tasks.extend(started.tasks.into_iter().chain([handed.task]));
        self.monitor.set_roles(&self.roles);
        Ok(changes)
    }

    /// Reads the TLS files of every role again. Returns one result for each role that has such files.
    pub async fn reload_tls(&self) -> Vec<Result<(), zklb_net::tls::TlsError>> {
        let reloads = Vec::from_iter(self.roles.iter().filter_map(|role| role.reload_tls.clone()));
        let reload_all = move || reloads.iter().map(|reload| reload()).collect();
        tokio::task::spawn_blocking(reload_all).await.unwrap_or_default()
    }

    /// Waits for a process that wants to take over, and answers [`inspect`] meanwhile. Fails if a role panics. Safe to
    /// cancel.
    pub async fn next_successor(&mut self) -> Result<Successor, JoinError> {
        loop {
            let relays = &self.context.threads.inboxes;
            let next =
                OptionFuture::from(self.control.as_mut().map(|it| it.next_successor(relays)));
            tokio::select! {
                Some(successor) = next => return Ok(successor),
                Some(ended) = self.tasks.next() => ended?,
                else => std::future::pending().await,
            }
        }
    }

    /// Passes the sockets to `successor`, begins to pass the streams, and returns how many connections there are. The
    /// caller then waits until the agent has [ended](Self::ended). If this fails or is cancelled, the agent goes on as
    /// it was.
    pub async fn hand_over(&mut self, successor: Successor) -> Result<usize, HandoverError> {
        let control = self.control.iter().map(|socket| (SocketUse::Control, socket.as_fd()));
        let admin = self.admin.iter().map(|socket| (SocketUse::Admin, socket.as_fd()));
        let activated = self.activated.iter().map(|socket| (SocketUse::Activated, socket.as_fd()));
        let recipient = Recipient::Process(
            control.chain(admin).chain(activated).collect(),
            self.context.links.clone(),
        );
        let handed = hand_over(successor.request, &self.roles, recipient).await?;
        self.tasks.push(handed.task);
        self.control.take().into_iter().for_each(|mut socket| socket.set_owned(false));
        self.admin = None;
        self.activated.clear();
        Ok(handed.connections)
    }

    /// Starts to drain every role, and closes the control socket, so that a new process starts afresh.
    pub fn stop(&mut self) {
        self.control = None;
        self.context.stop.cancel();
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
