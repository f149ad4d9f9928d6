//! A server's life: listen, register, accept, drain, deregister.

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::builder::Builder;
use crate::error::BindError;
use crate::handler::Handler;
use crate::monitor::Monitor;
use crate::session::Session;
use crate::shared::Shared;
use crate::socket::{self, Room};
use crate::{handshake, mover, presence, route};

/// The pause after a failed accept, which is nearly always for want of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// A stopping server stays listed this long, so that those who watch can tell its leaving from a crash.
const NOTICE: Duration = Duration::from_millis(500);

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

        let shared = Arc::new(Shared::new(settings, room.sessions));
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
    /// It then admits nobody, and moves its sessions to other servers. Those that have found none after
    /// half the drain timeout get their replies and a goodbye. It deregisters last.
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
        let balance = shared
            .stopping
            .run_until_cancelled(async { tokio::join!(warm_up(&shared), mover::run(&shared)) });
        // The slow start must have begun before the first session or record.
        tokio::join!(biased; balance, serve, presence::keep(&shared, local_addr, &drained));
    }
}

/// Never ends, so that it can run beside the mover.
async fn warm_up(shared: &Shared) -> Infallible {
    let (began, time) = (Instant::now(), shared.settings.slow_start);
    loop {
        let percent = zklb_balance::ramp(began.elapsed(), time);
        shared.tally.ramp(percent);
        if percent == 100 {
            return pending().await;
        }
        sleep(time / 90).await;
    }
}

async fn drain(shared: &Shared, mut connections: JoinSet<()>) {
    info!("stopping, with {} sessions to see off", shared.tally.count().connections);
    let (began, limit) = (Instant::now(), shared.tuning().drain_timeout);
    shared.steer(|orders| orders.stop = true);
    if !shared.settings.ha {
        let mut standing = shared.tally.subscribe();
        let _ = timeout(limit / 2, standing.wait_for(|now| now.count.connections == 0)).await;
    }
    shared.stopping.cancel();
    let all_done = async { while connections.join_next().await.is_some() {} };
    if timeout(limit.saturating_sub(began.elapsed()), all_done).await.is_err() {
        warn!("cutting {} connections off at the drain timeout", connections.len());
        connections.shutdown().await;
    }
    // A standby is waiting for an active server to go.
    if shared.registered.load(Ordering::Relaxed) && !shared.settings.ha {
        sleep_until(began + NOTICE.min(limit)).await;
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
