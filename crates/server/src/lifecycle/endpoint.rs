//! A server's listening socket, and the loop that accepts on it.
//!
//! The loop stops accepting while the server is paused for a hand-over, and closes the port when the server retires or,
//! if its settings say so, while it is out of service.
//!
//! The limit on open files caps the connections. The process's [`DescriptorBudget`] leaves 48 descriptors to ZooKeeper
//! and the application, and keeps some more back so that a full server can still tell clients that it is full.

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{fmt, io};

use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use tokio::task::JoinSet;
use tokio::time::sleep;
use zklb_log::info;
use zklb_net::sys::{DescriptorBudget, TcpListener};

use super::{drain_delay, run_registered};
use crate::admission::accept::{Incoming, accept};
use crate::admission::pending::PendingHandshakes;
use crate::admission::{port, spare};
use crate::builder::Builder;
use crate::error::BindError;
use crate::presence::address::{self, AddressCheck};
use crate::stage::Stage;
use crate::state::traffic::TRAFFIC_PERIOD;
use crate::state::{State, StopGuard};

/// A listening socket and the state of its server, which has yet to register. The kinds of server that listen differ
/// only in what they run for each connection.
pub(crate) struct Endpoint {
    listener: Arc<TcpListener>,
    pub(crate) pending: Arc<PendingHandshakes>,
    pub(crate) local_addr: SocketAddr,
    descriptors: DescriptorBudget,
    /// Applies to the address that the server moves to once there is a route to ZooKeeper.
    pub(crate) check_address: AddressCheck,
    pub(crate) state: Arc<State>,
    _stop: StopGuard,
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("local_addr", &self.local_addr).finish_non_exhaustive()
    }
}

impl Endpoint {
    /// Listens where `config` says. The caller has validated it.
    pub(crate) async fn bind(
        mut config: Builder,
        port: u16,
        budget: DescriptorBudget,
    ) -> Result<Self, BindError> {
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
        let state = State::new(config, Some(budget.clone()));
        Ok(Self {
            listener: share(&state, listener),
            pending: Arc::default(),
            local_addr,
            descriptors: budget,
            check_address: Box::new(|_| Ok(())),
            _stop: StopGuard(state.clone()),
            state,
        })
    }

    /// Runs `serve` for each connection until `stop` completes, and then drains.
    pub(crate) async fn run<Task: Future<Output = ()> + Send + 'static>(
        self,
        serve: impl Fn(Incoming) -> Task,
        stop: impl Future<Output = ()>,
    ) {
        let Self {
            mut listener,
            pending,
            mut local_addr,
            descriptors,
            check_address,
            state,
            _stop,
        } = self;
        let mut stop = pin!(stop);
        if state.config.awaits_route {
            let routed = address::listen_once_routed(&state.config, local_addr, &check_address);
            let routed = tokio::select! {
                () = &mut stop => return,
                routed = Box::pin(routed) => routed,
            };
            if let Some((socket, address)) = routed {
                listener = share(&state, socket);
                local_addr = address;
            }
        }
        info!("listening on {local_addr}");
        state.is_listening.store(true, Ordering::Relaxed);
        let stop = stop.then(|()| drain_delay::announce_stop(&state));
        let mut stop = pin!(stop.then(|()| spare::outlast_early_data(&state)).fuse());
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
                        &descriptors,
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
        tokio::select! {
            biased;
            () = run_registered(&state, local_addr, work) => {}
            never = publish_traffic(&state), if state.registry.is_some() => match never {},
        }
    }
}

async fn publish_traffic(state: &State) -> Infallible {
    loop {
        sleep(TRAFFIC_PERIOD).await;
        state.review_traffic();
    }
}

/// Lets a `ServerHandle` find `listener` for as long as the returned value keeps it open.
fn share(state: &State, listener: TcpListener) -> Arc<TcpListener> {
    let listener = Arc::new(listener);
    *state.port.lock() = Arc::downgrade(&listener);
    listener
}

/// Waits until the server should accept again, and returns the socket to accept on. If the server retires instead, this
/// closes the socket and never returns.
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
