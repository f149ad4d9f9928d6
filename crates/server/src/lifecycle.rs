//! A server's life: listen, register, accept, drain, deregister.

use std::future::pending;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fmt, io};

use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use tokio::task::JoinSet;
use tokio::time::{sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use zklb_balance::Offer;
use zklb_log::{info, plural, warn};
use zklb_net::sys::{DescriptorBudget, TcpListener};
use zklb_registry::Protocol;

use crate::admission::accept::{Incoming, accept};
use crate::admission::pending::PendingHandshakes;
use crate::admission::port;
use crate::builder::Builder;
use crate::error::BindError;
use crate::presence::{self, address};
use crate::rebalance::{self, slow_start};
use crate::stage::Stage;
use crate::state::counter::NOTICE;
use crate::state::{State, StopGuard};

/// A listening socket and the state of its server, which has yet to register. A [`Server`](crate::Server) and an
/// [`Acceptor`](crate::Acceptor) differ only in what they run for each connection.
pub(crate) struct Endpoint {
    listener: Arc<TcpListener>,
    pub(crate) pending: Arc<PendingHandshakes>,
    pub(crate) local_addr: SocketAddr,
    max_sockets: usize,
    pub(crate) state: Arc<State>,
    _stop: StopGuard,
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("local_addr", &self.local_addr).finish_non_exhaustive()
    }
}

impl Endpoint {
    pub(crate) async fn bind(
        mut config: Builder,
        port: u16,
        budget: DescriptorBudget,
    ) -> Result<Self, BindError> {
        config.vet()?;
        let address = address::listening_address(&mut config, port).await;
        let listener = address::listen(&config, address).await?;
        Self::new(config, listener, budget).map_err(|cause| BindError::Listen { address, cause })
    }

    pub(crate) fn new(
        config: Builder,
        listener: TcpListener,
        budget: DescriptorBudget,
    ) -> io::Result<Self> {
        let local_addr = listener.local_addr()?;
        let state = State::new(config, budget.admitted);
        let listener = share(&state, listener);
        let pending = Arc::default();
        let _stop = StopGuard(state.clone());
        Ok(Self { listener, pending, local_addr, max_sockets: budget.connections, state, _stop })
    }

    /// Runs `serve` for each connection until `stop` completes, and then drains.
    pub(crate) async fn run<Task: Future<Output = ()> + Send + 'static>(
        self,
        serve: impl Fn(Incoming) -> Task,
        stop: impl Future<Output = ()>,
    ) {
        let Self { mut listener, pending, mut local_addr, max_sockets, state, _stop } = self;
        let mut stop = pin!(stop.fuse());
        if state.config.awaits_route {
            let routed = tokio::select! {
                () = &mut stop => return,
                routed = Box::pin(address::listen_once_routed(&state.config, local_addr)) => routed,
            };
            if let Some((socket, address)) = routed {
                listener = share(&state, socket);
                local_addr = address;
            }
        }
        info!("listening on {local_addr}");
        let mut connections = JoinSet::new();
        let work = async {
            let mut listener = listener;
            port::ready(&state).await;
            loop {
                if state.stage() == Stage::Serving {
                    let interruption = async {
                        tokio::select! {
                            () = &mut stop => {}
                            () = port::out_of_service(&state) => {}
                            () = state.until_stage(|stage| stage != Stage::Serving) => {}
                        }
                    };
                    accept(
                        &listener,
                        &pending,
                        &state,
                        max_sockets,
                        &mut connections,
                        &serve,
                        interruption,
                    )
                    .await;
                }
                if stop.is_terminated() {
                    return connections;
                }
                listener = tokio::select! {
                    () = &mut stop => return connections,
                    listener = resume(&state, listener, local_addr) => listener,
                };
            }
        };
        run_registered(&state, local_addr, work).await;
    }
}

fn share(state: &State, listener: TcpListener) -> Arc<TcpListener> {
    let listener = Arc::new(listener);
    *state.port.lock() = Arc::downgrade(&listener);
    listener
}

/// Waits until the server is to accept again, and returns the socket to do so on. A retired one never is.
async fn resume(
    state: &State,
    listener: Arc<TcpListener>,
    address: SocketAddr,
) -> Arc<TcpListener> {
    let reopen = async {
        state.until_stage(|stage| stage == Stage::Serving).await;
        if !port::is_out_of_service(state) {
            return listener;
        }
        drop(listener);
        share(state, port::reopen(state, address).await)
    };
    tokio::select! {
        listener = reopen => return listener,
        () = state.until_stage(|stage| stage >= Stage::Retired) => {}
    }
    pending().await
}

/// Keeps the server at `address` listed and level during `work`, and drains the connections that it leaves.
pub(crate) async fn run_registered(
    state: &State,
    address: SocketAddr,
    work: impl Future<Output = JoinSet<()>>,
) {
    let drained = CancellationToken::new();
    let serve = async {
        drain(state, work.await).await;
        drained.cancel();
    };
    let balance = state.stopping.run_until_cancelled(async {
        tokio::join!(
            slow_start::run(&state.counter, state.config.slow_start, state.inherited_age()),
            rebalance::run(state)
        )
    });
    // Boxed, or its depth would count against the compiler's recursion limit in whoever awaits a server.
    let presence = Box::pin(presence::keep(state, address, &drained));
    // The slow start must have begun before the first session or record.
    tokio::join!(biased; balance, serve, presence);
}

/// For half of the drain timeout connections are asked to leave at a pace. Then sessions get their goodbyes,
/// and streams are all asked at once. Near the end a stream's goodbye no longer waits for a good moment, and what is
/// left at the end is cut off.
async fn drain(state: &State, mut connections: JoinSet<()>) {
    let began = state.begin_stop();
    let limit = state.settings().drain_timeout;
    let mut status = state.counter.subscribe();
    let mut empties_within = async |time: Duration| {
        let empty = status.wait_for(|now| now.count.connections == 0);
        timeout(time.saturating_sub(began.elapsed()), empty).await.is_ok()
    };
    // Adopted streams have no task among `connections`.
    let mut stayers = 0;
    if !state.config.ha
        && !empties_within(limit / 2).await
        && state.config.protocol != Protocol::Framed
    {
        state.table.round().for_each(|stream| _ = stream.offer(Offer::ANYWHERE));
        let last_goodbyes_at = state.directives().borrow().last_goodbyes_at().unwrap_or(began);
        if !empties_within(last_goodbyes_at - began).await {
            state.table.reconsider_offers();
            empties_within(limit).await;
        }
        stayers = state.table.all().len();
    }
    state.stopping.cancel();
    let all_done = async { while connections.join_next().await.is_some() {} };
    if timeout(limit.saturating_sub(began.elapsed()), all_done).await.is_err() || stayers > 0 {
        let left = plural(connections.len().max(stayers), "connection");
        warn!("cutting {left} off at the drain timeout");
        connections.shutdown().await;
    }
    // It stays listed for a moment, so that those who watch can tell its leaving from a crash. An active server
    // does not, because a standby is waiting for it to go.
    if state.registered.load(Ordering::Relaxed) && !state.config.ha && state.is_incumbent() {
        sleep_until(began + NOTICE.min(limit)).await;
    }
}
