//! Taking plain connections, and relaying each to the server that the policy picks.

mod accept;
mod connection;
pub(crate) mod handover;

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::pin::pin;
use std::sync::{Arc, Once};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use zklb_client::{Builder, ConnectError, Connector, Monitor, StreamGuard};
use zklb_log::{info, plural, warn};
use zklb_net::sys::{self, DescriptorBudget, Traffic, Transport};
use zklb_registry::settings::DRAIN_TIMEOUT;
use zklb_server::extension::Stage;
use zklb_server::{BindError, Networks};
use zklb_wire::Origin;

use crate::error::Error;
use crate::listener::accept::AcceptLoop;
use crate::listener::connection::{PendingConnection, Shared};
use crate::listener::handover::Handover;
use crate::locality::rule_out_loop;
use crate::proxy_header;
use crate::relay::end::End;
use crate::relay::jobs::{Jobs, OwnedJobs};
use crate::relay::settings::Relaying;
use crate::relay::threads::RelayThreads;

/// Balances the connections of plain TCP clients over forwarded, observed and plain servers.
///
/// It reads nothing from a connection until a server has taken it, so one that fails costs the client
/// only time. With no server by the connect timeout, the connection is closed.
#[must_use]
pub struct Listener {
    socket: Arc<TcpListener>,
    /// Another descriptor of the same, for the event loop that accepts.
    accepting: TcpListener,
    local_addr: SocketAddr,
    drain_timeout: Duration,
    handover: Handover,
    jobs: OwnedJobs,
    shared: Arc<Shared>,
    searches: mpsc::UnboundedReceiver<PendingConnection>,
}

/// The settings of a [`Listener`] that a client does not have.
#[derive(Clone, Debug)]
#[must_use]
pub struct ListenerBuilder {
    relaying: Relaying,
    drain_timeout: Duration,
    proxy_protocol: bool,
    allowed: Option<Networks>,
}

impl ListenerBuilder {
    /// Admits, besides clients on loopback, only those in these networks, and resets the connection of any other.
    pub fn allow(self, networks: impl Into<Option<Networks>>) -> Self {
        Self { allowed: networks.into(), ..self }
    }

    /// How it relays.
    pub fn relaying(self, relaying: Relaying) -> Self {
        Self { relaying, ..self }
    }

    /// How long it waits for its streams when it stops. The default is 10 s.
    pub fn drain_timeout(self, drain_timeout: Duration) -> Self {
        Self { drain_timeout, ..self }
    }

    /// Begins each connection to a plain server with its client's address, in version 2 of the PROXY protocol. Every
    /// plain server must expect that. A forwarder gets the address in any case.
    pub fn proxy_protocol(self, proxy_protocol: bool) -> Self {
        Self { proxy_protocol, ..self }
    }

    /// Listens on `address`. Of the settings of `client`, those for requests have no effect, a fixed list
    /// is one of plain servers, and a connection's key is its client's IP address.
    pub async fn bind(self, client: Builder, address: SocketAddr) -> Result<Listener, Error> {
        let socket = sys::listen(address, Traffic::Bytes).await.and_then(|it| it.into_std());
        let socket = socket.map_err(|cause| BindError::Listen { address, cause })?;
        let threads = RelayThreads::start(self.relaying.threads).map_err(Error::Threads)?;
        self.on(client, socket, threads, Stage::Serving)
    }

    pub(crate) fn on(
        self,
        client: Builder,
        socket: TcpListener,
        threads: Arc<RelayThreads>,
        stage: Stage,
    ) -> Result<Listener, Error> {
        let Self { relaying, drain_timeout, proxy_protocol, allowed } = self;
        let budget =
            DescriptorBudget::for_relay(threads.count()).map_err(BindError::Descriptors)?;
        let max_streams = budget.connections.min(Semaphore::MAX_PERMITS) as u32;
        let local_addr = socket.local_addr().map_err(BindError::Listener)?;
        if allowed.is_none() && !local_addr.ip().to_canonical().is_loopback() {
            warn!(
                "anyone who can reach {local_addr} reaches the servers, as if from this machine; to prevent that, \
                 use --allow"
            );
        }
        let accepting = socket.try_clone().map_err(BindError::Listener)?;
        let warning = Once::new();
        let may_dial = move |server: &_| {
            let report =
                |error: &_| warning.call_once(|| warn!("skipping a listed server: {error}"));
            rule_out_loop(local_addr, server).inspect_err(report).is_ok()
        };
        let client = client.listening_on(local_addr);
        let connector = Connector::filtered(
            client,
            may_dial,
            proxy_protocol.then_some(proxy_header::encode_across),
        );
        connector
            .streams_by_server()
            .iter()
            .try_for_each(|(server, _)| rule_out_loop(local_addr, server))?;

        let socket = Arc::new(socket);
        let jobs = OwnedJobs::new(threads);
        let handover = Handover {
            stage: watch::Sender::new(stage),
            port: Arc::downgrade(&socket),
            connector: connector.clone(),
            relaying,
            max_streams,
            permits: Semaphore::new(max_streams as usize).into(),
            jobs: jobs.jobs.clone(),
        };
        let (sender, searches) = mpsc::unbounded_channel();
        let shared =
            Arc::new(Shared { connector, relaying, proxy_protocol, allowed, searches: sender });
        Ok(Listener {
            socket,
            accepting,
            local_addr,
            drain_timeout,
            handover,
            jobs,
            shared,
            searches,
        })
    }
}

impl Listener {
    /// The default settings.
    pub fn builder() -> ListenerBuilder {
        ListenerBuilder {
            relaying: Relaying::default(),
            drain_timeout: (DRAIN_TIMEOUT.default)(),
            proxy_protocol: false,
            allowed: None,
        }
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// Its metrics and readiness, in which a stream is a session.
    pub fn monitor(&self) -> Monitor {
        self.shared.connector.monitor()
    }

    pub(crate) fn handover(&self) -> Handover {
        self.handover.clone()
    }

    /// Relays until `stop` completes. It then waits for its streams until the drain timeout, and resets
    /// those that are left.
    pub async fn serve(self, stop: impl Future<Output = ()>) {
        let Self {
            socket,
            accepting,
            local_addr,
            drain_timeout,
            handover,
            jobs: owned,
            shared,
            searches,
        } = self;
        let Handover { stage, permits, max_streams, jobs, .. } = &handover;
        let mut stop = pin!(stop.fuse());
        let is_open = watch::Sender::new(true);
        let accept = async {
            let mut stage = stage.subscribe();
            let _ = stage.wait_for(|stage| *stage >= Stage::Serving).await;
            jobs.start(AcceptLoop::new(
                accepting,
                shared.clone(),
                permits.clone(),
                is_open.subscribe(),
            ));
            info!("listening on {local_addr}");
            let _ = stage.wait_for(|stage| *stage >= Stage::Retired).await;
        };
        let life = async {
            tokio::select! {
                biased;
                () = accept => {}
                () = &mut stop => {}
            }
            is_open.send_replace(false);
            jobs.review();
            is_open.closed().await;
            drop(socket);
            if !stop.is_terminated() {
                stop.await;
            }
            info!("stopping, with {} to wait for", plural(handover.connections(), "stream"));
            if timeout(drain_timeout, permits.acquire_many(*max_streams)).await.is_err() {
                let left = plural(handover.connections(), "stream");
                warn!("cutting {left} off at the drain timeout");
            }
        };
        let pass_on_news = async {
            loop {
                shared.connector.any_cut().await;
                jobs.review();
            }
        };
        tokio::select! {
            () = life => {}
            () = pass_on_news => {}
            never = run_searches(searches, jobs) => match never {},
        }
        drop(owned);
        shared.connector.close().await;
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Listener").field("local_addr", &self.local_addr).finish_non_exhaustive()
    }
}

async fn run_searches(
    mut waiting: mpsc::UnboundedReceiver<PendingConnection>,
    jobs: &Jobs,
) -> Infallible {
    let mut searches = JoinSet::new();
    loop {
        tokio::select! {
            Some(pending) = waiting.recv() => drop(searches.spawn(search(pending))),
            Some(found) = searches.join_next() => match found {
                Ok((pending, Ok((guard, transport, greeting)))) => {
                    if let Ok(server) = End::from_tokio(transport) {
                        jobs.start(pending.join(Bytes::new(), (server, greeting), guard));
                    }
                }
                Ok((pending, Err(error))) => {
                    warn!("closed the connection from {}: {error}", pending.origin().source);
                    pending.give_up();
                }
                // A custom policy has panicked.
                Err(_) => {}
            }
        }
    }
}

async fn search(
    pending: PendingConnection,
) -> (PendingConnection, Result<(StreamGuard, Transport, Bytes), ConnectError>) {
    let Origin { source, destination, .. } = pending.origin();
    let found = pending.shared().connector.connect_for(source, destination).await;
    (pending, found)
}
