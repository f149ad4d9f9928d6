//! A server's life: it listens, registers, accepts connections, drains, and deregisters.
//!
//! [`endpoint`] owns the listening socket and runs the accept loop. [`run_registered`] runs what every kind of server
//! has besides: its record, its rebalancer and, at the end, its [`drain`](mod@drain).

mod drain;
pub(crate) mod drain_delay;
pub(crate) mod endpoint;
pub(crate) mod signal;

use std::net::SocketAddr;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::drain::drain;
use crate::own_waker::with_own_waker;
use crate::presence;
use crate::rebalance::{self, slow_start};
use crate::state::State;

const DESCRIPTORS_REVIEW: Duration = Duration::from_secs(1);

/// Keeps the server at `address` registered and rebalancing while `work` runs. Then drains the connections whose tasks
/// `work` returns, and deregisters.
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
            drain_delay::run(state),
            watch_descriptors(state),
            rebalance::work::run(state),
            rebalance::run(state)
        )
    });
    // Boxed, or its depth would count against the compiler's recursion limit in whoever awaits a server.
    let presence = Box::pin(presence::keep(state, address, &drained));
    let keys = async {
        if let Some(keys) = state.keys() {
            keys.run(&drained).await;
        }
    };
    // The slow start must have begun before the first session or record.
    tokio::join!(biased; with_own_waker(balance), serve, with_own_waker(presence), with_own_waker(keys));
}

/// Has the server report that it is full while the process's descriptors leave it no room. It would otherwise look
/// empty, and attract clients that it must refuse.
async fn watch_descriptors(state: &State) {
    while let Some(budget) = &state.descriptors {
        sleep(DESCRIPTORS_REVIEW).await;
        state.counter.review_room(budget.room());
    }
}
