//! Taking plain connections, and relaying each to the server that the policy picks.

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Once};
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use zklb_client::streams::{Dialer, Stream};
use zklb_client::{Builder, ConnectError, Monitor};
use zklb_log::{info, warn};
use zklb_registry::Protocol;
use zklb_server::streams::{Room, listen};

use crate::arrival::{Guest, Lobby};
use crate::door::Door;
use crate::end::End;
use crate::error::Error;
use crate::locality::rule_out_loop;
use crate::pumps::{Inboxes, Pumps};
use crate::relaying::Relaying;

/// Balances the connections of plain TCP clients over forwarded, observed and plain servers.
///
/// It reads nothing from a connection until a server has taken it, so one that fails costs the client
/// only time. With no server by the connect timeout, the connection is closed.
#[must_use]
pub struct Listener {
    socket: TcpListener,
    local_addr: SocketAddr,
    max_streams: u32,
    drain_timeout: Duration,
    pumps: Pumps,
    lobby: Arc<Lobby>,
    searches: mpsc::UnboundedReceiver<Guest>,
}

/// The settings of a [`Listener`] that a client does not have.
#[derive(Clone, Debug)]
#[must_use]
pub struct ListenerBuilder {
    relaying: Relaying,
    drain_timeout: Duration,
}

impl ListenerBuilder {
    /// How it relays.
    pub fn relaying(self, relaying: Relaying) -> Self {
        Self { relaying, ..self }
    }

    /// How long it waits for its streams when it stops. The default is 10 s.
    pub fn drain_timeout(self, drain_timeout: Duration) -> Self {
        Self { drain_timeout, ..self }
    }

    /// Listens on `address`. Of the settings of `client`, those for requests have no effect, a fixed list
    /// is one of plain servers, and a connection's key is its client's IP address.
    pub async fn bind(self, client: Builder, address: SocketAddr) -> Result<Listener, Error> {
        let Self { relaying, drain_timeout } = self;
        let max_streams =
            Room::for_streams(relaying.threads.get())?.sockets.min(Semaphore::MAX_PERMITS) as u32;
        let ((socket, local_addr), warning) = (listen(address, Protocol::Tcp, Ok)?, Once::new());
        let dialer = Dialer::new(client, move |server| {
            let report =
                |error: &_| warning.call_once(|| warn!("skipping a listed server: {error}"));
            rule_out_loop(local_addr, server).inspect_err(report).is_ok()
        });
        dialer.servers().iter().try_for_each(|server| rule_out_loop(local_addr, server))?;

        let (pumps, (sender, searches)) =
            (Pumps::start(relaying.threads).map_err(Error::Threads)?, mpsc::unbounded_channel());
        let lobby = Arc::new(Lobby { dialer, relaying, searches: sender });
        Ok(Listener { socket, local_addr, max_streams, drain_timeout, pumps, lobby, searches })
    }
}

impl Listener {
    /// The default settings.
    pub fn builder() -> ListenerBuilder {
        ListenerBuilder { relaying: Relaying::default(), drain_timeout: Duration::from_secs(10) }
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// Its metrics and readiness, in which a stream is a session.
    pub fn monitor(&self) -> Monitor {
        self.lobby.dialer.monitor()
    }

    /// Relays until `stop` completes. It then waits for its streams until the drain timeout, and resets
    /// those that are left.
    pub async fn serve(self, stop: impl Future<Output = ()>) {
        let Self { socket, local_addr, max_streams, drain_timeout, pumps, lobby, searches } = self;
        let (places, is_open) =
            (Arc::new(Semaphore::new(max_streams as usize)), watch::Sender::new(true));
        pumps.inboxes.start(Door::new(socket, lobby.clone(), places.clone(), is_open.subscribe()));
        info!("listening on {local_addr}");

        let life = async {
            stop.await;
            is_open.send_replace(false);
            pumps.inboxes.review();
            is_open.closed().await;
            let streams = || max_streams as usize - places.available_permits();
            info!("stopping, with {} streams to wait for", streams());
            if timeout(drain_timeout, places.acquire_many(max_streams)).await.is_err() {
                warn!("cutting {} streams off at the drain timeout", streams());
            }
        };
        let sever_dead = async {
            loop {
                if lobby.dialer.sever_dead().await {
                    pumps.inboxes.review();
                }
            }
        };
        tokio::select! {
            () = life => {}
            () = sever_dead => {}
            never = run_searches(searches, &lobby, &pumps.inboxes) => match never {},
        }
        drop(pumps);
        lobby.dialer.close().await;
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Listener").field("local_addr", &self.local_addr).finish_non_exhaustive()
    }
}

async fn run_searches(
    mut guests: mpsc::UnboundedReceiver<Guest>,
    lobby: &Arc<Lobby>,
    pumps: &Inboxes,
) -> Infallible {
    let mut searches = JoinSet::new();
    loop {
        tokio::select! {
            Some(guest) = guests.recv() => drop(searches.spawn(search(guest, lobby.clone()))),
            Some(found) = searches.join_next() => match found {
                Ok((guest, Ok(Stream { transport, greeting, hold }))) => {
                    if let Ok(server) = End::from_tokio(transport) {
                        pumps.start(guest.join((server, greeting), hold, lobby.relaying));
                    }
                }
                Ok((Guest { mut end, peer, .. }, Err(error))) => {
                    end.is_whole = true;
                    warn!("closed the connection from {peer}: {error}");
                }
                // A custom policy has panicked.
                Err(_) => {}
            }
        }
    }
}

async fn search(guest: Guest, lobby: Arc<Lobby>) -> (Guest, Result<Stream, ConnectError>) {
    let dialled = guest.end.socket.local_addr().unwrap_or(guest.peer);
    let found = lobby.dialer.connect(guest.peer, dialled).await;
    (guest, found)
}
