//! Placing plain connections. This is for `zklb-sidecar`, and is not an API.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use fastrand::Rng;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::sleep;
use zklb_balance::{Pick, Policy, Round};
use zklb_log::warn;
use zklb_registry::Address;
use zklb_tls::Transport;
use zklb_wire::{Origin, Reason};

use crate::builder::Builder;
use crate::claim::{Claim, Manner};
use crate::dial::{Answer, Placed, failure};
use crate::error::ConnectError;
use crate::monitor::Monitor;
use crate::placer::Placer;
use crate::search::Purpose;
use crate::view::Cargo;

const CHECK_EVERY: Duration = Duration::from_secs(1);

/// Opens streams where the policy says. It must be used within a tokio runtime.
pub struct Dialer {
    placer: Arc<Placer>,
    /// A flag for each server in use, cleared when that server is found dead.
    lifelines: Mutex<HashMap<Address, Arc<AtomicBool>>>,
}

/// A connection to a server that has taken it.
pub struct Stream {
    pub transport: Transport,
    /// What the server has sent already.
    pub greeting: Bytes,
    pub hold: Hold,
}

/// A pick that the caller is to dial itself, and then to report on.
pub struct Proposal {
    pub address: SocketAddr,
    /// When to give up on it.
    pub deadline: Instant,
    began: Instant,
    claim: Claim,
}

/// A stream counts on its server until this is dropped.
pub struct Hold {
    _claim: Claim,
    lifeline: Arc<AtomicBool>,
}

impl Hold {
    /// Whether its server has been found dead.
    pub fn is_severed(&self) -> bool {
        !self.lifeline.load(Ordering::Relaxed)
    }
}

impl Dialer {
    /// Of the servers in ZooKeeper, it uses those that it `may_dial`.
    pub fn new(
        settings: Builder,
        may_dial: impl Fn(&Address) -> bool + Send + Sync + 'static,
    ) -> Self {
        let cargo = Cargo::Bytes { may_dial: Box::new(may_dial) };
        Self { placer: Placer::start(settings, cargo), lifelines: Mutex::default() }
    }

    /// The first choice for a connection from `source`, if that takes no waiting for a count, a name or a
    /// handshake. Failing this, or if its dial fails, [`Self::connect`] does all that it takes.
    pub fn propose(&self, source: SocketAddr) -> Option<Proposal> {
        let view = &self.placer.view;
        let mut roster = view.is_recent().then(|| view.current()).filter(|_| view.is_direct())?;
        let mut pick = match roster.rules().policy {
            Policy::Hash | Policy::Custom(_) => Pick::new(key(source)),
            _ => Pick::default(),
        };
        let Round::Checked { server, .. } = pick.next_round(&mut roster, &mut Rng::new())? else {
            return None;
        };
        let address = (server.host().ip()?, server.port()).into();
        let claim = Claim::new(&view.roster, &mut roster, server);
        self.placer.probe(roster);

        let (began, patience) = (Instant::now(), self.placer.patience.lock().for_proposal());
        (claim.manner == Manner::Plain).then_some(Proposal {
            address,
            deadline: began + patience,
            began,
            claim,
        })
    }

    pub fn connected(&self, Proposal { began, mut claim, .. }: Proposal) -> Hold {
        claim.connected(began, true);
        self.placer.succeeded(began.elapsed());
        self.hold(claim)
    }

    /// With no `error`, it was late.
    pub fn failed(&self, Proposal { claim, .. }: Proposal, error: Option<io::Error>) {
        let Some(error) = error else {
            return claim.roster.lock().avoid(&claim.server, Instant::now());
        };
        let answer = failure(&claim, error.into());
        self.placer.meters.get().inspect(|meters| meters.dialled(&answer));
    }

    /// Tries servers until one takes the connection from `source`, or until the connect timeout.
    pub async fn connect(
        &self,
        source: SocketAddr,
        destination: SocketAddr,
    ) -> Result<Stream, ConnectError> {
        let origin = Origin { source, destination, bound: self.placer.view.is_tied() };
        let placed = self.placer.place_in_time(Purpose::Stream(origin), key(source)).await;
        let Placed { link, claim, .. } = placed.inspect_err(|_| {
            self.placer.meters.get().inspect(|meters| meters.streamed(false));
        })?;
        let (transport, greeting) = link.into_parts();
        Ok(Stream { transport, greeting, hold: self.hold(claim) })
    }

    fn hold(&self, claim: Claim) -> Hold {
        self.placer.meters.get().inspect(|meters| meters.streamed(true));
        let mut lifelines = self.lifelines.lock();
        let lifeline =
            lifelines.entry(claim.server.clone()).or_insert_with(|| Arc::new(true.into())).clone();
        Hold { _claim: claim, lifeline }
    }

    /// Waits a second, and then severs the streams of each server that has left the directory and fails a
    /// direct check. Either sign alone may be the fault of ZooKeeper, or of a moment. Returns whether
    /// there were any.
    pub async fn sever_dead(&self) -> bool {
        sleep(CHECK_EVERY).await;
        self.lifelines.lock().retain(|_, lifeline| Arc::strong_count(lifeline) > 1);
        let checks = self.claim_departed().into_iter().map(|claim| self.placer.ask_count(claim));
        let mut any = false;
        for (server, _, answer) in join_all(checks).await {
            if let Some(cause) = cause_of_death(answer)
                && let Some(lifeline) = self.lifelines.lock().remove(&server)
            {
                let streams = Arc::strong_count(&lifeline) - 1;
                warn!(
                    "{server} has left the directory and fails a check ({cause}); closing its {streams} streams"
                );
                self.placer.meters.get().inspect(|meters| meters.severed.inc_by(streams as u64));
                lifeline.store(false, Ordering::Relaxed);
                any = true;
            }
        }
        any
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

fn key(source: SocketAddr) -> Arc<[u8]> {
    source.ip().to_canonical().to_string().as_bytes().into()
}

fn cause_of_death(answer: Answer) -> Option<String> {
    match answer {
        Answer::Refused(Reason::Draining, _) => None,
        Answer::Refused(_, cause) | Answer::Failed(cause) => Some(cause),
        _ => None,
    }
}
