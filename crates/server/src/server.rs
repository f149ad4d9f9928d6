//! A server's life: listen, register, accept, drain, deregister.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use zklb_registry::Registry;

use crate::builder::Builder;
use crate::error::BindError;
use crate::handler::Handler;
use crate::meters::Meters;
use crate::monitor::Monitor;
use crate::session::Session;
use crate::socket::{self, Room};
use crate::tally::Tally;
use crate::term::Term;
use crate::{handshake, presence, route};

/// The pause after a failed accept, which is nearly always for want of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// What all the connections of a server share.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) settings: Builder,
    pub(crate) tally: Arc<Tally>,
    pub(crate) stopping: CancellationToken,
    /// Set while an active/standby server leads.
    pub(crate) term: Mutex<Option<Term>>,
    pub(crate) registry: Option<Registry>,
    /// Set once the record has been in ZooKeeper.
    pub(crate) registered: AtomicBool,
    /// Set once the application has asked for a monitor.
    pub(crate) meters: OnceLock<Meters>,
}

/// A server that listens, and is about to [`serve`](Self::serve).
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    local_addr: SocketAddr,
    room: Room,
    shared: Arc<Shared>,
}

impl Server {
    /// The default settings.
    pub fn builder() -> Builder {
        Builder::new()
    }

    pub(crate) async fn bind(settings: Builder, port: u16) -> Result<Self, BindError> {
        if let Some((host, _)) = settings.advertise.as_ref().filter(|(host, _)| host.is_wildcard())
        {
            return Err(BindError::Wildcard(host.clone()));
        }
        if settings.ha && settings.service.is_none() {
            return Err(BindError::StandbyWithoutService);
        }
        let room = Room::of_this_process()?;
        let address = SocketAddr::new(route::listening_ip(&settings).await, port);
        let failed = |cause| BindError::Listen { address, cause };
        let listener = socket::listen(address).map_err(failed)?;
        let local_addr = listener.local_addr().map_err(failed)?;

        let wanted = settings.max_connections.map_or(room.sessions, u32::from);
        if wanted > room.sessions {
            warn!("the limit on open files allows {} sessions, not {wanted}", room.sessions);
        }
        let shared = Arc::new(Shared {
            tally: Tally::new(wanted.min(room.sessions), settings.weight, settings.ha),
            stopping: CancellationToken::new(),
            term: Mutex::default(),
            registry: settings.service.clone().map(Registry::open),
            registered: AtomicBool::new(false),
            meters: OnceLock::new(),
            settings,
        });
        Ok(Self { listener, local_addr, room, shared })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// The server's metrics and readiness. It counts and times nothing unless this is called.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.shared.clone())
    }

    /// Registers, and serves each session with a handler from `new_handler`, until `stop` completes.
    ///
    /// It then admits nobody, answers the requests that it has accepted, says goodbye to each
    /// client and deregisters. Clients send the requests that it did not accept elsewhere.
    pub async fn serve<H: Handler>(
        self,
        new_handler: impl Fn(Session) -> H + Send + Sync + 'static,
        stop: impl Future<Output = ()>,
    ) {
        let Self { listener, local_addr, room, shared } = self;
        let new_handler = Arc::new(new_handler);
        let (mut connections, drained) = (JoinSet::new(), CancellationToken::new());
        info!("listening on {local_addr}");

        let greet =
            |stream, peer| handshake::greet(stream, peer, shared.clone(), new_handler.clone());
        let serve = async {
            tokio::select! {
                () = stop => {}
                never = accept(listener, room, &mut connections, greet) => match never {},
            }
            drain(&shared, connections).await;
            drained.cancel();
        };
        tokio::join!(serve, presence::keep(&shared, local_addr, &drained));
    }
}

async fn drain(shared: &Shared, mut connections: JoinSet<()>) {
    info!("stopping, with {} sessions to see off", shared.tally.count().connections);
    shared.tally.drain();
    shared.stopping.cancel();
    let all_done = async { while connections.join_next().await.is_some() {} };
    if timeout(shared.settings.drain_timeout, all_done).await.is_err() {
        warn!("cutting {} connections off at the drain timeout", connections.len());
        connections.shutdown().await;
    }
}

async fn accept<Task: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    room: Room,
    connections: &mut JoinSet<()>,
    greet: impl Fn(TcpStream, SocketAddr) -> Task,
) -> Infallible {
    let mut failing = false;
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < room.sockets => match accepted {
                Ok((stream, peer)) => {
                    failing = false;
                    connections.spawn(greet(stream, peer));
                }
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        warn!("cannot accept connections for now: {error}");
                    }
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}
