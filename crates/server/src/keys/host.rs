//! A server's lease, and the keys that it owns or is about to.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use zklb_log::warn;
use zklb_net::sys::{self, Transport};
use zklb_registry::{Address, KeyName, KeyOwner, Keys};
use zklb_wire::{Link, SessionId, WantedKey};

use super::destinations::Destinations;
use super::life::{self, Origin};
use super::tenure::Tenure;
use super::{Open, handover};
use crate::session::Session;
use crate::session::failure::{Denied, Failure, Redirect};
use crate::state::State;
use crate::state::counter::Counted;
use crate::state::keys::{KeyService, Location};

/// The most keys that are leaving at once. Each takes a connection.
const MOVES_AT_ONCE: usize = 64;
/// A client that waited longer for its answer would take this server for a frozen one, though ZooKeeper is at fault.
const LOCATE_WITHIN: Duration = Duration::from_secs(1);
const REFUSE_FOR: Duration = Duration::from_secs(60);

pub(crate) struct Host {
    pub(super) state: Arc<State>,
    pub(super) registry: Keys,
    pub(super) open: Open,
    pub(super) destinations: Destinations,
    pub(super) moves: Semaphore,
    term: watch::Sender<Option<Term>>,
    /// A key has an entry for as long as its task runs, so it never has two tasks.
    table: Mutex<BTreeMap<KeyName, watch::Receiver<Phase>>>,
    /// The keys that this server has failed to open, each with the time until which it takes no hand-over of it.
    refused: Mutex<BTreeMap<KeyName, Instant>>,
    tasks: TaskTracker,
    aborted: CancellationToken,
}

/// The time for which one lease holds.
#[derive(Clone)]
pub(super) struct Term {
    pub(super) owner: Arc<KeyOwner>,
    pub(super) ended: CancellationToken,
}

/// What a key's task is doing, for the sessions that want to join.
#[derive(Clone)]
pub(super) enum Phase {
    /// It is not known who will own the key: it is being claimed, moved or given up.
    Unsettled,
    /// The key is owned, and the application is making its value.
    Opening(Arc<Tenure>),
    Serving(Arc<Tenure>),
    Gone(End),
}

/// Why a key's task has ended.
#[derive(Clone)]
pub(super) enum End {
    /// It has no owner, as far as this server knows.
    Free,
    Elsewhere(Address),
    /// The application will not open it, and says this.
    Denied(String),
    Failed(String),
}

impl Host {
    pub(super) fn install(state: &Arc<State>, open: Open) -> Result<Arc<Self>, &'static str> {
        let config = &state.config;
        let mut installed = state.keys.lock();
        let registry =
            state.registry.as_ref().ok_or("the server must be registered under a service")?;
        if installed.is_some() {
            return Err("a server has one set of keys");
        } else if config.ha {
            return Err("an active/standby server has no peers to share them with");
        } else if config.tls.is_some() != config.peer_tls.is_some() {
            return Err(
                "give both Builder::tls and Builder::peer_tls, by which it dials its peers",
            );
        }
        let host = Arc::new(Self {
            state: state.clone(),
            registry: Keys::open_leased(registry.service().clone()),
            open,
            destinations: Destinations::new(registry),
            moves: Semaphore::new(MOVES_AT_ONCE),
            term: watch::Sender::default(),
            table: Mutex::default(),
            refused: Mutex::default(),
            tasks: TaskTracker::new(),
            aborted: CancellationToken::new(),
        });
        *installed = Some(host.clone());
        state.counter.count_keys(0);
        Ok(host)
    }

    pub(super) async fn join(
        self: &Arc<Self>,
        name: &KeyName,
        session: &Session,
    ) -> Result<Arc<Tenure>, Failure> {
        loop {
            let prefers_zone = session.session_key().is_some_and(|key| key.prefers_zone);
            let (mut phases, _) = self.start(name, Origin::Session { prefers_zone }).await;
            loop {
                let phase = phases.borrow_and_update().clone();
                match phase {
                    Phase::Serving(tenure) if tenure.admit(session)? => return Ok(tenure),
                    Phase::Gone(End::Free) => break,
                    Phase::Gone(End::Elsewhere(owner)) => return Err(Redirect::to(owner).into()),
                    Phase::Gone(End::Denied(cause)) => return Err(Denied::because(cause).into()),
                    Phase::Gone(End::Failed(cause)) => return Err(cause.into()),
                    _ => phases.changed().await?,
                }
            }
        }
    }

    /// Starts a task for the key, once there is a lease. If it has one already, `origin` is given back.
    pub(super) async fn start(
        self: &Arc<Self>,
        name: &KeyName,
        origin: Origin,
    ) -> (watch::Receiver<Phase>, Option<Origin>) {
        let term = self.term().await;
        let mut table = self.table.lock();
        if let Some(phases) = table.get(name) {
            return (phases.clone(), Some(origin));
        }
        let (phase, phases) = watch::channel(Phase::Unsettled);
        table.insert(name.clone(), phases.clone());
        let (host, name) = (self.clone(), name.clone());
        sys::spawn(self.tasks.track_future(async move {
            let end = life::run(&host, &term, &name, origin, &phase).await;
            host.table.lock().remove(&name);
            phase.send_replace(Phase::Gone(end));
        }));
        (phases, None)
    }

    pub(super) fn refuse_for_a_while(&self, name: &KeyName) {
        let (mut refused, now) = (self.refused.lock(), Instant::now());
        refused.retain(|_, until| now < *until);
        refused.insert(name.clone(), now + REFUSE_FOR);
    }

    /// Waits for a lease.
    pub(super) async fn term(&self) -> Term {
        let mut terms = self.term.subscribe();
        loop {
            let term = terms.borrow_and_update().clone();
            match term.filter(|term| term.owner.is_valid()) {
                Some(term) => return term,
                None => drop(terms.changed().await),
            }
        }
    }

    /// Registers as an owner, and again whenever the lease has ended or the server's address has changed.
    async fn keep_terms(&self) {
        let mut addresses = self.state.advertised.subscribe();
        loop {
            let address = addresses.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
            let Some(address) = address else { return };
            let owner = Arc::new(KeyOwner::register(&self.registry, &address).await);
            let ended = self.aborted.child_token();
            self.term.send_replace(Some(Term { owner: owner.clone(), ended: ended.clone() }));
            let has_changed =
                |now: &Option<Address>| now.as_ref().is_some_and(|now| *now != address);
            tokio::select! {
                () = owner.ended() => warn!("lost the lease in ZooKeeper, and with it every key"),
                () = addresses.wait_for(has_changed).map(drop) => warn!("giving every key up, since the address has changed"),
            }
            self.term.send_replace(None);
            ended.cancel();
            owner.resign().await;
        }
    }

    async fn find(&self, key: &WantedKey, session: SessionId) -> Location {
        // The join will deny a bad name.
        let Ok(name) = KeyName::from_bytes(&key.name) else { return Location::Nowhere };
        let phases = self.table.lock().get(&name).cloned();
        if let Some(mut phases) = phases {
            let settled = phases.wait_for(|now| !matches!(now, Phase::Unsettled)).await;
            match settled.ok().map(|phase| phase.clone()) {
                Some(Phase::Opening(key) | Phase::Serving(key)) if key.is_held() => {
                    let is_expected = key.members.lock().expects(session);
                    return if is_expected { Location::Expected } else { Location::Here };
                }
                Some(Phase::Gone(End::Elsewhere(owner))) => return Location::Elsewhere(owner),
                _ => {}
            }
        }
        let term = self.term().await;
        match term.ended.run_until_cancelled(term.owner.other_owner_of(&name)).await {
            Some(Ok(owner)) => owner.map_or(Location::Nowhere, Location::Elsewhere),
            Some(Err(error)) => {
                warn!("cannot look the key {name} up: {error}");
                Location::Unknown
            }
            None => Location::Unknown,
        }
    }
}

impl KeyService for Host {
    fn run<'a>(&'a self, drained: &'a CancellationToken) -> BoxFuture<'a, ()> {
        Box::pin(async {
            drained.run_until_cancelled(self.keep_terms()).await;
            self.abort();
            self.registry.close().await;
        })
    }

    fn locate<'a>(&'a self, key: &'a WantedKey, session: SessionId) -> BoxFuture<'a, Location> {
        let found = timeout(LOCATE_WITHIN, self.find(key, session));
        found.map(|found| found.unwrap_or(Location::Unknown)).boxed()
    }

    fn refuses(&self, key: &[u8]) -> bool {
        let until =
            KeyName::from_bytes(key).ok().and_then(|name| self.refused.lock().get(&name).copied());
        until.is_some_and(|until| Instant::now() < until)
    }

    fn receive(
        self: Arc<Self>,
        key: Bytes,
        link: Link<Transport>,
        counted: Counted,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async move { handover::receive(&self, &key, link, counted).await })
    }

    fn all_gone(&self) -> BoxFuture<'_, ()> {
        self.tasks.close();
        self.tasks.wait().boxed()
    }

    fn abort(&self) {
        self.term.borrow().iter().for_each(|term| term.owner.revoke());
        self.registry.begin_close();
        self.aborted.cancel();
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").finish_non_exhaustive()
    }
}
