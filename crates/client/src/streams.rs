//! Placing plain connections. This is for `zklb-sidecar`, and is not an API.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::warn;
use zklb_registry::Address;
use zklb_wire::{Origin, Reason};

use crate::builder::Builder;
use crate::dial::{Answer, Claim, Placed};
use crate::error::ConnectError;
use crate::monitor::Monitor;
use crate::placer::Placer;
use crate::search::Purpose;
use crate::view::Cargo;

const CHECK_EVERY: Duration = Duration::from_secs(1);

/// Opens streams where the policy says.
pub struct Dialer {
    placer: Arc<Placer>,
    /// One for each server in use, cancelled when that server is found dead.
    lifelines: Mutex<HashMap<Address, Arc<CancellationToken>>>,
}

/// A connection to a server that has taken it.
pub struct Stream {
    pub socket: TcpStream,
    /// What the server has sent already.
    pub greeting: Bytes,
    pub hold: Hold,
}

/// A stream counts on its server until this is dropped.
pub struct Hold {
    _claim: Claim,
    lifeline: Arc<CancellationToken>,
    placer: Arc<Placer>,
}

impl Dialer {
    /// Needs a tokio runtime.
    pub fn new(settings: Builder) -> Self {
        Self { placer: Placer::start(settings, Cargo::Bytes), lifelines: Mutex::default() }
    }

    /// Tries servers until one takes the connection from `source`, or until the connect timeout.
    pub async fn connect(
        &self,
        source: SocketAddr,
        destination: SocketAddr,
    ) -> Result<Stream, ConnectError> {
        let origin = Origin { source, destination, bound: self.placer.view.is_tied() };
        let key = source.ip().to_canonical().to_string().into_bytes().into();
        let placed = self.placer.place_in_time(Purpose::Stream(origin), key).await;
        self.placer.meters.get().inspect(|meters| meters.streamed(placed.is_ok()));

        let Placed { link, claim, .. } = placed?;
        let lifeline = self.lifelines.lock().entry(claim.server.clone()).or_default().clone();
        let (socket, greeting) = link.into_parts();
        Ok(Stream {
            socket,
            greeting,
            hold: Hold { _claim: claim, lifeline, placer: self.placer.clone() },
        })
    }

    /// Severs the streams of each server that has left the directory and fails a direct check. Either
    /// sign alone may be the fault of ZooKeeper, or of a moment.
    pub async fn keep_watch(&self) -> Infallible {
        loop {
            sleep(CHECK_EVERY).await;
            self.lifelines.lock().retain(|_, lifeline| Arc::strong_count(lifeline) > 1);
            let checks =
                self.claim_departed().into_iter().map(|claim| self.placer.ask_count(claim));
            for (server, _, answer) in join_all(checks).await {
                if let Some(cause) = cause_of_death(answer)
                    && let Some(lifeline) = self.lifelines.lock().remove(&server)
                {
                    let streams = Arc::strong_count(&lifeline) - 1;
                    warn!(
                        "{server} has left the directory and fails a check ({cause}); closing its {streams} streams"
                    );
                    lifeline.cancel();
                }
            }
        }
    }

    fn claim_departed(&self) -> Vec<Claim> {
        let view = &self.placer.view;
        let mut roster = view.current();
        let departed = Vec::from_iter(roster.departed().cloned());
        departed.into_iter().map(|server| Claim::new(&view.roster, &mut roster, server)).collect()
    }

    /// Those that are known now.
    pub fn servers(&self) -> Vec<Address> {
        self.placer.view.sessions_by_server().into_iter().map(|(server, _)| server).collect()
    }

    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.placer.clone())
    }

    /// Ends the ZooKeeper session, and saves any cache file.
    pub async fn close(&self) {
        self.placer.view.close().await;
    }
}

fn cause_of_death(answer: Answer) -> Option<String> {
    match answer {
        Answer::Refused(Reason::Draining, _) => None,
        Answer::Refused(_, cause) | Answer::Failed(cause) => Some(cause),
        _ => None,
    }
}

impl Hold {
    /// Ends if the server is found dead.
    pub async fn severed(&self) {
        // Polling a token takes its lock, so each stream has a token of its own.
        self.lifeline.child_token().cancelled().await;
        self.placer.meters.get().inspect(|meters| meters.severed.inc());
    }
}
