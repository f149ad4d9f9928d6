//! Answering HAProxy's agent-check: a line on each connection, with the server's health, any drain and a weight.

use std::convert::Infallible;
use std::future::pending;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};
use zklb_balance::write_gap;
use zklb_net::sys::TcpListener;
use zklb_registry::Peers;

use crate::rebalance::peers;
use crate::stage::Stage;
use crate::state::State;
use crate::state::counter::Status;

const MIN_PERIOD: Duration = Duration::from_secs(1);
const WRITE_GAPS_PER_PERIOD: u32 = 4;
/// For how long a server that has just started says nothing, rather than call a program down that it has yet to check.
const INFORMED_WITHIN: Duration = Duration::from_secs(2);
/// A line fits any socket's buffer, so it never takes this long. It is also the pause after a failed accept.
const PATIENCE: Duration = Duration::from_millis(50);

pub(crate) async fn run(state: &State, listener: &TcpListener) -> Infallible {
    let percent = AtomicU8::new(100);
    let answer_all = async {
        let mut status = state.counter.subscribe();
        let is_informed = |now: &Status| !now.is_down() && now.address.is_some();
        let _ = timeout(INFORMED_WITHIN, status.wait_for(is_informed)).await;
        loop {
            let Ok((mut socket, _)) = listener.accept().await else {
                sleep(PATIENCE).await;
                continue;
            };
            let line = answer(&state.counter.status(), percent.load(Ordering::Relaxed));
            let _ = timeout(PATIENCE, socket.write_all(line.as_bytes())).await;
        }
    };
    let serve = async {
        state.until_stage(|stage| stage >= Stage::Serving).await;
        // The first answer must have the weight that a predecessor's last had.
        let mut peers = state.registry.as_ref().map(Peers::new);
        review(state, peers.as_mut(), &percent).await;
        let steer = async {
            loop {
                let servers = peers.as_ref().map_or(0, |peers| peers.names().len());
                sleep(MIN_PERIOD.max(write_gap(servers) * WRITE_GAPS_PER_PERIOD)).await;
                review(state, peers.as_mut(), &percent).await;
            }
        };
        tokio::join!(answer_all, steer)
    };
    tokio::select! {
        _ = serve => {}
        () = state.until_stage(|stage| stage >= Stage::Retired) => {}
    }
    pending().await
}

/// While ZooKeeper is away, the weight stays as it was.
async fn review(state: &State, peers: Option<&mut Peers>, percent: &AtomicU8) {
    if let Some((registry, peers)) = state.registry.as_ref().zip(peers)
        && let Some((own, peers)) = peers::read(state, registry, peers).await
    {
        percent.store(state.steering.lock().review(own, &peers), Ordering::Relaxed);
    }
}

/// Only the agent can undo its `down` or `drain`, and it cannot know what an earlier process has said. So each line
/// states both.
fn answer(status: &Status, percent: u8) -> String {
    let order = if status.is_draining() { "drain" } else { "ready" };
    let percent = if status.count.connections >= status.cap { 0 } else { percent };
    let health = match status {
        _ if status.is_down() => "down #its program fails the check",
        Status { standby: true, .. } => "down #standing by",
        _ => "up",
    };
    format!("{percent}% {order} {health}\n")
}
