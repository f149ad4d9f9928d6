//! A server's life: listen, register, accept, drain, deregister.

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use zklb_log::{info, warn};
use zklb_registry::Protocol;

use crate::accept::{Caller, accept};
use crate::builder::Builder;
use crate::error::BindError;
use crate::handler::Handler;
use crate::monitor::Monitor;
use crate::room::Room;
use crate::session::Session;
use crate::shared::Shared;
use crate::socket::listen;
use crate::{connection, mover, presence, route};

/// A stopping server stays listed this long, so that those who watch can tell its leaving from a crash.
const NOTICE: Duration = Duration::from_millis(500);

/// A server that listens, and is about to [`serve`](Self::serve).
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    local_addr: SocketAddr,
    room: Room,
    pub(crate) shared: Arc<Shared>,
}

impl Server {
    /// The default settings.
    pub fn builder() -> Builder {
        Builder::new()
    }

    pub(crate) async fn bind(settings: Builder, port: u16, room: Room) -> Result<Self, BindError> {
        settings.vet()?;
        let address = SocketAddr::new(route::listening_ip(&settings).await, port);
        let (listener, local_addr) = listen(address, settings.protocol, TcpListener::from_std)?;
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
        let (shared, new_handler) = (self.shared.clone(), Arc::new(new_handler));
        let greet = |caller| connection::run(caller, shared.clone(), new_handler.clone());
        self.run(greet, stop).await;
    }

    /// Runs `greet` for each connection.
    pub(crate) async fn run<Task: Future<Output = ()> + Send + 'static>(
        self,
        greet: impl Fn(Caller) -> Task,
        stop: impl Future<Output = ()>,
    ) {
        let Self { listener, local_addr, room, shared } = self;
        info!("listening on {local_addr}");
        let limits = (room, shared.settings.max_handshakes.get() as usize);
        let work = async {
            let mut connections = JoinSet::new();
            tokio::select! {
                () = stop => connections,
                never = accept(listener, limits, &mut connections, greet) => match never {},
            }
        };
        live(&shared, local_addr, work).await;
    }
}

/// Keeps the server at `address` listed and level during `work`, and drains the connections that it leaves.
pub(crate) async fn live(
    shared: &Shared,
    address: SocketAddr,
    work: impl Future<Output = JoinSet<()>>,
) {
    let drained = CancellationToken::new();
    let serve = async {
        drain(shared, work.await).await;
        drained.cancel();
    };
    let balance = shared
        .stopping
        .run_until_cancelled(async { tokio::join!(warm_up(shared), mover::run(shared)) });
    // Boxed, or its depth would count against the compiler's recursion limit in whoever awaits a server.
    let presence = Box::pin(presence::keep(shared, address, &drained));
    // The slow start must have begun before the first session or record.
    tokio::join!(biased; balance, serve, presence);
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
        // Framed sessions need the other half for their goodbyes.
        let patience = if shared.settings.protocol == Protocol::Framed { limit / 2 } else { limit };
        let _ = timeout(patience, standing.wait_for(|now| now.count.connections == 0)).await;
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
