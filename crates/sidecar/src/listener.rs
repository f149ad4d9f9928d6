//! Taking plain connections, and relaying each to the server that the policy picks.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::{info, warn};
use zklb_client::streams::{Dialer, Stream};
use zklb_client::{Builder, ConnectError, Monitor};
use zklb_server::BindError;
use zklb_server::streams::{Room, accept, listen};

use crate::error::Error;
use crate::locality::rule_out_loop;
use crate::relay::{End, KEEPALIVE, relay};

const LOG_GAP: Duration = Duration::from_secs(1);

/// Balances the connections of plain TCP clients over forwarded, observed and plain servers.
///
/// It reads nothing from a connection until a server has taken it, so one that fails costs the client
/// only time. With no server by the connect timeout, the connection is closed.
#[must_use]
pub struct Listener {
    socket: TcpListener,
    room: Room,
    drain_timeout: Duration,
    shared: Shared,
}

struct Shared {
    dialer: Dialer,
    local_addr: SocketAddr,
    keepalive: Option<Duration>,
    /// When a connection's closing was last logged, and how many have gone unlogged since.
    unplaced: Mutex<(Option<Instant>, u64)>,
}

impl Listener {
    /// Listens on `address`. Of the settings of `client`, those for requests have no effect, a fixed list
    /// is one of plain servers, and a connection's key is its client's IP address. Needs a tokio runtime.
    pub fn bind(address: SocketAddr, client: Builder) -> Result<Self, Error> {
        let (room, failed) = (Room::for_streams()?, |cause| BindError::Listen { address, cause });
        let socket = listen(address).map_err(failed)?;
        let (local_addr, dialer) = (socket.local_addr().map_err(failed)?, Dialer::new(client));
        dialer.servers().iter().try_for_each(|server| rule_out_loop(local_addr, server))?;
        let shared =
            Shared { dialer, local_addr, keepalive: Some(KEEPALIVE), unplaced: Mutex::default() };
        Ok(Self { socket, room, drain_timeout: Duration::from_secs(10), shared })
    }

    /// How long it waits for its streams when it stops. The default is 10 s.
    pub fn drain_timeout(self, drain_timeout: Duration) -> Self {
        Self { drain_timeout, ..self }
    }

    /// As [for a forwarder](crate::ForwarderBuilder::keepalive).
    pub fn keepalive(mut self, idle: impl Into<Option<Duration>>) -> Self {
        self.shared.keepalive = idle.into();
        self
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.shared.local_addr
    }

    /// Its metrics and readiness, in which a stream is a session.
    pub fn monitor(&self) -> Monitor {
        self.shared.dialer.monitor()
    }

    /// Relays until `stop` completes. It then waits for its streams until the drain timeout, and resets
    /// those that are left.
    pub async fn serve(self, stop: impl Future<Output = ()>) {
        let Self { socket, room, drain_timeout, shared } = self;
        let (shared, mut streams) = (Arc::new(shared), JoinSet::new());
        info!("listening on {}", shared.local_addr);
        let work = async {
            let greet = |client, peer| carry(client, peer, shared.clone());
            tokio::select! {
                () = stop => {}
                never = accept(socket, room, &mut streams, greet) => match never {},
            }
            info!("stopping, with {} streams to wait for", streams.len());
            let all_done = async { while streams.join_next().await.is_some() {} };
            if timeout(drain_timeout, all_done).await.is_err() {
                warn!("cutting {} streams off at the drain timeout", streams.len());
                streams.shutdown().await;
            }
        };
        tokio::select! {
            () = work => shared.dialer.close().await,
            never = shared.dialer.keep_watch() => match never {},
        }
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Listener").field("local_addr", &self.local_addr()).finish_non_exhaustive()
    }
}

/// The whole life of one stream.
async fn carry(client: TcpStream, peer: SocketAddr, shared: Arc<Shared>) {
    let dialled = match shared.local_addr {
        any if any.ip().is_unspecified() => client.local_addr().unwrap_or(any),
        own => own,
    };
    // Boxed, so that an idle stream does not carry a search.
    let Stream { socket, greeting, hold } =
        match Box::pin(shared.dialer.connect(peer, dialled)).await {
            Ok(stream) => stream,
            Err(error) => return shared.report(peer, &error),
        };
    let (client, server) =
        (End { socket: client, first: greeting }, End { socket, first: Bytes::new() });
    tokio::select! {
        biased;
        () = relay(client, server, shared.keepalive) => {}
        () = hold.severed() => {}
    }
}

impl Shared {
    fn report(&self, peer: SocketAddr, error: &ConnectError) {
        let (logged_at, unlogged) = &mut *self.unplaced.lock();
        if logged_at.is_some_and(|at| at.elapsed() < LOG_GAP) {
            return *unlogged += 1;
        }
        *logged_at = Some(Instant::now());
        match std::mem::take(unlogged) {
            0 => warn!("closed the connection from {peer}: {error}"),
            more => warn!("closed the connection from {peer}, and {more} before it: {error}"),
        }
    }
}
