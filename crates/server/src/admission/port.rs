//! Closing the port while the server is out of service, for a server whose settings ask for that.
//!
//! A balancer in front reads no record, and takes any connection that opens for a good one. Only a refused connection
//! makes it try another server, and fails its checks.

use std::future::pending;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use zklb_log::{info, warn};
use zklb_net::sys::{self, TcpListener, Traffic};

use crate::state::State;
use crate::state::status::Status;

/// How long a new server waits for its first health report before it closes its port. Connections wait in the backlog
/// meanwhile.
const FIRST_CHECK: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Waits until the server should begin to accept. A successor does not wait, because its health is known by then.
pub(crate) async fn ready(state: &State) {
    if state.config.closes_port_when_out_of_service && state.config.predecessor.is_none() {
        let _ = timeout(FIRST_CHECK, state.counter.until(Status::is_in_service)).await;
    }
}

pub(crate) fn is_out_of_service(state: &State) -> bool {
    state.config.closes_port_when_out_of_service && !state.counter.status().is_in_service()
}

/// Waits until the port should be closed. It never returns for a server that keeps its port open.
pub(crate) async fn out_of_service(state: &State) {
    if !state.config.closes_port_when_out_of_service {
        return pending().await;
    }
    state.counter.until(|status| !status.is_in_service()).await;
}

/// Listens on `address` again once the server is back in service.
pub(crate) async fn reopen(state: &State, address: SocketAddr) -> TcpListener {
    info!("refusing connections on {address} while out of service");
    loop {
        state.counter.until(Status::is_in_service).await;
        match sys::listen(address, Traffic::Bytes).await {
            Ok(listener) => {
                info!("accepting connections on {address} again");
                return listener;
            }
            Err(error) => warn!("cannot listen on {address} again: {error}; still trying"),
        }
        sleep(RETRY_PAUSE).await;
    }
}
