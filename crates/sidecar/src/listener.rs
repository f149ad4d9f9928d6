//! Taking plain connections, and relaying each to the server that the policy picks.

mod accept;
mod connection;
mod database;
mod guard;
pub(crate) mod handover;
mod pending;
mod search;

use std::net::{SocketAddr, TcpListener};
use std::pin::pin;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use tokio::sync::{mpsc, watch};
use zklb_client::relay::{Options, RelayConnector};
use zklb_client::{Builder, Monitor};
use zklb_log::{info, plural, warn};
use zklb_net::sys::{self, DescriptorBudget, Traffic};
use zklb_protocols::{StreamProtocol, has_lossless_moves, is_database};
use zklb_registry::settings::DRAIN_TIMEOUT;
use zklb_server::extension::Stage;
use zklb_server::{BindError, Networks};

use crate::error::Error;
use crate::listener::accept::AcceptLoop;
use crate::listener::database::Databases;
pub use crate::listener::database::{DatabaseRole, DatabaseSettings};
use crate::listener::handover::Handover;
use crate::listener::pending::Shared;
use crate::listener::search::Search;
use crate::proxy_header;
use crate::relay::jobs::OwnedJobs;
use crate::relay::settings::Relaying;
use crate::relay::threads::RelayThreads;
use crate::self_dial::rule_out_loop;

/// Balances the connections of plain TCP clients over forwarded, observed and plain servers.
///
/// A client's bytes reach one program at most. They wait until a server has taken the connection, so one that fails
/// costs the client only time. The exception is a far forwarder that has answered within the last moments, which gets
/// the first of them with the hello. With no server by the connect timeout, the connection is closed.
#[must_use]
pub struct Listener {
    socket: Arc<TcpListener>,
    /// Another descriptor of the same socket, for the event loop that accepts.
    accepting: TcpListener,
    local_addr: SocketAddr,
    drain_timeout: Duration,
    handover: Handover,
    jobs: OwnedJobs,
    shared: Arc<Shared>,
    searches: mpsc::UnboundedReceiver<Search>,
}

/// The settings of a [`Listener`] that a client does not have.
#[derive(Clone, Debug)]
#[must_use]
pub struct ListenerBuilder {
    relaying: Relaying,
    drain_timeout: Duration,
    proxy_protocol: bool,
    allowed: Option<Networks>,
    protocol: Option<StreamProtocol>,
    rebalances_streams: bool,
    database: DatabaseSettings,
}

impl ListenerBuilder {
    /// Admits, besides clients on loopback, only those in these networks, and resets the connection of any other.
    pub fn allow(self, networks: impl Into<Option<Networks>>) -> Self {
        Self { allowed: networks.into(), ..self }
    }

    /// The protocol that its clients speak, in the clear. The listener then levels and drains observed programs, by
    /// asking clients to reconnect when an observer wants them gone. It also says goodbye to its clients when it stops.
    /// For a database it follows the servers' roles, and moves the sessions without their clients' noticing.
    pub fn protocol(self, protocol: impl Into<Option<StreamProtocol>>) -> Self {
        Self { protocol: protocol.into(), ..self }
    }

    /// Consents to moves for balance that can lose something, as any move of a WebSocket or an MQTT client can. It
    /// needs a [protocol](Self::protocol). An observer's own consent has the same effect.
    pub fn rebalance_streams(self, rebalances_streams: bool) -> Self {
        Self { rebalances_streams, ..self }
    }

    /// The settings that apply if its [protocol](Self::protocol) is that of a database.
    pub fn database(self, database: DatabaseSettings) -> Self {
        Self { database, ..self }
    }

    /// Fails if a file that it needs for `service` cannot be used.
    pub(crate) async fn validate(&self, service: &str) -> Result<(), Error> {
        self.database
            .validate(service)
            .await
            .map_err(|cause| Error::PasswordFile("--passfile", cause))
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
        let Self {
            relaying,
            drain_timeout,
            proxy_protocol,
            allowed,
            protocol,
            rebalances_streams,
            database,
        } = self;
        match protocol {
            None if rebalances_streams => return Err(Error::ConsentWithoutProtocol),
            Some(protocol) if is_database(protocol) && rebalances_streams => {
                return Err(Error::NotForDatabases(
                    "moves a session whole or not at all, and needs no consent",
                ));
            }
            Some(protocol) if is_database(protocol) && proxy_protocol => {
                return Err(Error::NotForDatabases(
                    "cannot send a PROXY header, which its servers do not read",
                ));
            }
            Some(protocol) if !rebalances_streams && !has_lossless_moves(protocol) => info!(
                "{protocol} clients are moved only in a drain, since a move can lose messages; \
                 --rebalance-streams also moves them for balance"
            ),
            _ => {}
        }
        let budget =
            DescriptorBudget::for_relay(threads.count()).map_err(BindError::Descriptors)?;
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
        let options = Options {
            listen: local_addr,
            may_dial: Box::new(may_dial),
            preamble: proxy_protocol.then_some(proxy_header::encode_across),
            moves_streams: protocol.is_some(),
            allows_loss: rebalances_streams,
            mixes_roles: database.role == DatabaseRole::Any,
        };
        let connector = RelayConnector::new(client, options);
        connector.servers().try_for_each(|server| rule_out_loop(local_addr, &server))?;
        let databases =
            protocol.filter(|it| is_database(*it)).map(|it| Arc::new(Databases::new(it, database)));
        if databases.is_some() && connector.registry().is_none() {
            return Err(Error::NotForDatabases(
                "learns the roles from ZooKeeper, and so cannot use a fixed list",
            ));
        }

        let socket = Arc::new(socket);
        let jobs = OwnedJobs::new(threads);
        let (sender, searches) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            connector,
            relaying,
            protocol,
            databases,
            allows_loss: rebalances_streams,
            has_seen_unfollowed: false.into(),
            proxy_protocol,
            allowed,
            searches: sender,
        });
        let handover = Handover {
            stage: watch::Sender::new(stage),
            port: Arc::downgrade(&socket),
            connector: shared.connector.clone(),
            shared: Arc::downgrade(&shared),
            descriptors: budget,
            jobs: jobs.jobs.clone(),
        };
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
            protocol: None,
            rebalances_streams: false,
            database: DatabaseSettings::default(),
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

    /// Relays until `stop` completes. It then asks its clients to leave if it knows their protocol, waits for its
    /// streams until the drain timeout, and resets those that are left.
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
        let Handover { stage, descriptors, jobs, .. } = &handover;
        let mut stop = pin!(stop.fuse());
        let is_open = watch::Sender::new(true);
        let accept = async {
            let mut stage = stage.subscribe();
            let _ = stage.wait_for(|stage| *stage >= Stage::Serving).await;
            jobs.start(AcceptLoop::new(
                accepting,
                shared.clone(),
                descriptors.clone(),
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
                tokio::select! {
                    () = stop => {}
                    never = handover.retire() => match never {},
                }
            }
            info!("stopping, with {} to wait for", plural(handover.connections(), "stream"));
            handover.drain(drain_timeout).await;
        };
        let pass_on_news = async {
            loop {
                shared.connector.news().await;
                jobs.review();
            }
        };
        let follow_databases = async {
            match &shared.databases {
                Some(databases) => databases.follow(&shared.connector, local_addr, jobs).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = life => {}
            never = follow_databases => match never {},
            () = pass_on_news => {}
            never = search::run_all(searches, jobs) => match never {},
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
