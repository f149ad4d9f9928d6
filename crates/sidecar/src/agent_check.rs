//! Answering HAProxy's `agent-check`. Each connection gets one line, with a weight, any drain, and the server's health.
//!
//! The weight makes up for connections that HAProxy does not see, such as those of other balancers. About once a second
//! the server compares its true count with its fair share, and [`Steering`] turns a gap that is not closing into an
//! estimate of the unseen connections. The weight follows that estimate and so settles, where one that followed the gap
//! itself would oscillate.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use zklb_balance::{Steering, write_gap};
use zklb_server::extension::{Health, PeerReader, ServerHandle, ServerStatus, Stage};

/// The least time between two reviews of the weight.
const MIN_PERIOD: Duration = Duration::from_secs(1);
/// In a large fleet, reviews are this many times rarer than a server's writes of its record.
const WRITE_GAPS_PER_PERIOD: u32 = 4;
/// How long a server that has just started may leave checks unanswered. It would otherwise report a program as down
/// that it has not checked yet.
const STARTUP_WAIT: Duration = Duration::from_secs(2);
/// A line fits any socket's buffer, so writing it never takes this long.
const WRITE_TIMEOUT: Duration = Duration::from_millis(50);
/// The pause after a failed accept.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Answers the agent-checks of one server. Clones share their estimate.
#[derive(Clone)]
pub(crate) struct Responder(Arc<Mutex<Steering>>);

impl Responder {
    /// `unseen` is the predecessor's [estimate](Self::unseen), or 0.
    pub(crate) fn new(unseen: u32) -> Self {
        Self(Arc::new(Mutex::new(Steering::resume(unseen.into()))))
    }

    /// The estimated number of the server's connections that HAProxy does not see.
    pub(crate) fn unseen(&self) -> u32 {
        self.0.lock().unseen.round() as u32
    }

    /// Answers on `listener` from when `server` begins to serve until it retires. Before and after that, a predecessor
    /// or a successor answers on the same socket.
    pub(crate) async fn run(&self, server: &ServerHandle, listener: &TcpListener) -> Infallible {
        let percent = AtomicU8::new(100);
        let serve = async {
            server.stage_reached(Stage::Serving).await;
            // The first review comes before the first answer, so that a hand-over does not reset the weight.
            let mut peers = server.peers();
            self.review(peers.as_mut(), &percent).await;
            let keep_reviewing = async {
                loop {
                    let servers = peers.as_ref().map_or(0, PeerReader::fleet_size);
                    sleep(MIN_PERIOD.max(write_gap(servers) * WRITE_GAPS_PER_PERIOD)).await;
                    self.review(peers.as_mut(), &percent).await;
                }
            };
            tokio::join!(answer_all(server, listener, &percent), keep_reviewing)
        };
        tokio::select! {
            _ = serve => {}
            () = server.stage_reached(Stage::Retired) => {}
        }
        pending().await
    }

    /// Updates the weight in `percent`. While ZooKeeper is away, the weight stays as it was.
    async fn review(&self, peers: Option<&mut PeerReader>, percent: &AtomicU8) {
        if let Some(peers) = peers
            && let Some((own, peers)) = peers.read().await
        {
            percent.store(self.0.lock().review(own, &peers), Ordering::Relaxed);
        }
    }
}

async fn answer_all(server: &ServerHandle, listener: &TcpListener, percent: &AtomicU8) {
    let started = async {
        tokio::join!(
            server.settings_loaded(),
            server.until_health(|health| *health != Health::Unknown)
        )
    };
    let _ = timeout(STARTUP_WAIT, started).await;
    loop {
        let Ok((mut socket, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let line = answer(server.status(), percent.load(Ordering::Relaxed));
        let _ = timeout(WRITE_TIMEOUT, socket.write_all(line.as_bytes())).await;
    }
}

/// HAProxy keeps an agent's `down` or `drain` until the agent takes it back, and this process cannot know what an
/// earlier one has said. So every line states both the drain and the health.
fn answer(status: ServerStatus, percent: u8) -> String {
    let percent = if status.is_full { 0 } else { percent };
    let order = if status.is_draining { "drain" } else { "ready" };
    let health = if status.is_down {
        "down #its program fails the check"
    } else if status.is_standby {
        "down #standing by"
    } else {
        "up"
    };
    format!("{percent}% {order} {health}\n")
}
