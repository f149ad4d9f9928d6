//! The roster and the settings that a client's sessions share, kept in step with ZooKeeper.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use tokio::time::timeout;
use zklb_balance::{BreakerMode, BreakerState, Count, Listing, Policy, Roster};
use zklb_log::warn;
use zklb_registry::{
    Address, Company, Directory, Document, Entry, Live, Protocol, Record, Registry, Snapshot,
    State, Store,
};
use zklb_tls::ClientTls;

use crate::builder::{Builder, Servers};
use crate::bulkhead::Bulkhead;
use crate::error::ConnectError;
use crate::shared_roster::{Locked, SharedRoster};
use crate::tuning::Tuning;

/// The first settings and the first list come together, but in either order.
const SETTINGS_WAIT: Duration = Duration::from_millis(20);

/// What a client's connections carry, and so which servers it can use.
pub(crate) enum Cargo {
    Frames,
    Bytes { may_dial: Box<dyn Fn(&Address) -> bool + Send + Sync> },
}

impl Cargo {
    fn is_frames(&self) -> bool {
        matches!(self, Self::Frames)
    }

    fn suits(&self, entry: &Entry) -> bool {
        self.speaks(entry)
            && match self {
                Self::Frames => true,
                Self::Bytes { may_dial } => may_dial(&entry.record.address),
            }
    }

    fn speaks(&self, Entry { record, .. }: &Entry) -> bool {
        match self {
            Self::Frames => record.protocol == Protocol::Framed,
            Self::Bytes { .. } => matches!(record.protocol, Protocol::Stream | Protocol::Tcp),
        }
    }
}

struct Source {
    registry: Registry,
    directory: Directory,
    settings: Live<Arc<Document>>,
    company: Option<Company>,
}

/// What the roster last took in.
#[derive(Default)]
struct Inputs {
    snapshot: Arc<Snapshot>,
    settings: Arc<Document>,
    forced: HashMap<Address, BreakerMode>,
    zone_is_missing: bool,
    is_direct: bool,
}

/// The settings in force.
pub(crate) struct Terms {
    pub(crate) tuning: Tuning,
    pub(crate) bulkhead: Option<Arc<Bulkhead>>,
}

impl Terms {
    /// The requests in a bulkhead of another size finish there, and do not count in the new one.
    fn new(tuning: Tuning, old: Option<Arc<Bulkhead>>) -> Self {
        let of_size =
            |size| old.filter(|old| old.size == size).unwrap_or_else(|| Bulkhead::new(size).into());
        let bulkhead = tuning.max_in_flight.map(|limit| of_size((limit, tuning.max_queued)));
        Self { tuning, bulkhead }
    }
}

pub(crate) struct View {
    pub(crate) roster: SharedRoster,
    pub(crate) tls: Option<ClientTls>,
    pub(crate) zone: Option<String>,
    cargo: Cargo,
    source: Option<Source>,
    own: Tuning,
    /// These two are locked after the roster.
    inputs: Mutex<Inputs>,
    terms: RwLock<Terms>,
}

impl View {
    pub(crate) fn new(
        Builder { servers, tls, zone, cache_file, tuning }: Builder,
        cargo: Cargo,
    ) -> Self {
        let (mut roster, now) = (Roster::new(zone.clone()), Instant::now());
        roster.set_rules(tuning.rules.clone());
        let mut inputs = Inputs::default();
        let source = match servers {
            Servers::Registered(service) => {
                let registry = Registry::open(service);
                let settings = Store::new(&registry).follow();
                let directory = match cache_file {
                    Some(path) => Directory::cached(&registry, path),
                    None => Directory::open(&registry),
                };
                let company = (!cargo.is_frames()).then(|| Company::join(&registry));
                Some(Source { registry, directory, settings, company })
            }
            Servers::Fixed(addresses) => {
                if zone.is_some() || cache_file.is_some() {
                    warn!("with a fixed list of servers, a zone or a cache file has no effect");
                }
                inputs.is_direct =
                    tls.is_none() && addresses.iter().all(|server| server.host().ip().is_some());
                let listing =
                    |server| Listing { plain: !cargo.is_frames(), ..Listing::new(server) };
                roster.list(addresses.into_iter().map(listing), now);
                roster.set_modes(|_| tuning.breaker, now);
                None
            }
        };
        let (roster, terms) = (SharedRoster::new(roster), Terms::new(tuning.clone(), None).into());
        Self { roster, tls, zone, cargo, source, own: tuning, inputs: inputs.into(), terms }
    }

    /// The name to put in hellos. A fixed list is taken on trust.
    pub(crate) fn service(&self) -> &str {
        self.source.as_ref().map_or("", |source| source.registry.service().name())
    }

    /// Whether no session would move to make loads more even.
    pub(crate) fn is_tied(&self) -> bool {
        let roster = self.roster.lock();
        roster.rules().policy != Policy::LeastConnections
            || self.source.is_none() && roster.sessions().count() == 1
    }

    /// Whether a change of weight can move a session without an offer.
    pub(crate) fn follows_keys(&self) -> bool {
        self.roster.lock().rules().keys_agree()
    }

    pub(crate) fn terms<T>(&self, read: impl FnOnce(&Terms) -> T) -> T {
        read(&self.terms.read())
    }

    /// The roster, brought up to the latest snapshot and settings.
    pub(crate) fn current(&self) -> Locked<'_> {
        let (mut roster, now) = (self.roster.lock(), Instant::now());
        if let Some(Source { directory, settings, company, .. }) = &self.source {
            roster.set_company(company.as_ref().and_then(Company::size));
            let (snapshot, settings) = (directory.snapshot(), settings.get());
            let mut inputs = self.inputs.lock();
            let is_relisted = !Arc::ptr_eq(&snapshot, &inputs.snapshot);
            let is_retuned = !Arc::ptr_eq(&settings, &inputs.settings);
            (inputs.snapshot, inputs.settings) = (snapshot, settings);
            if is_relisted {
                let suits = |entry: &&Entry| self.agrees_on_tls(entry) && self.cargo.suits(entry);
                let usable = Vec::from_iter(inputs.snapshot.entries().iter().filter(suits));
                let is_direct = |Entry { record, .. }: &Entry| {
                    record.protocol == Protocol::Tcp && record.address.host().ip().is_some()
                };
                roster.list(usable.iter().copied().map(listing), now);
                inputs.is_direct = !self.cargo.is_frames()
                    && self.tls.is_none()
                    && usable.into_iter().all(is_direct);
                self.check_zone(&mut inputs);
            }
            if is_retuned {
                let tuning = self.own.overruled_by(inputs.settings.for_service());
                roster.set_rules(tuning.rules.clone());
                let mut terms = self.terms.write();
                *terms = Terms::new(tuning, terms.bulkhead.take());
            }
            if is_relisted || is_retuned {
                self.set_modes(&mut roster, &inputs);
            }
        }
        roster.tick(now);
        roster
    }

    /// The record only saves a dial. What a client speaks depends on its own settings alone.
    fn agrees_on_tls(&self, entry: &Entry) -> bool {
        entry.record.tls == self.tls.is_some()
    }

    pub(crate) fn force_breaker(&self, server: &Address, mode: BreakerMode) {
        let (mut roster, mut inputs) = (self.roster.lock(), self.inputs.lock());
        inputs.forced.insert(server.clone(), mode);
        self.set_modes(&mut roster, &inputs);
    }

    fn set_modes(&self, roster: &mut Roster<Address>, Inputs { settings, forced, .. }: &Inputs) {
        let own = |server: &Address| forced.get(server).copied().unwrap_or(self.own.breaker);
        let mode = |server: &_| settings.for_server(server).breaker.unwrap_or_else(|| own(server));
        roster.set_modes(mode, Instant::now());
    }

    /// A misspelt zone would otherwise go unnoticed.
    fn check_zone(&self, Inputs { snapshot, zone_is_missing, .. }: &mut Inputs) {
        let (Some(zone), entries @ [_, ..]) = (&self.zone, snapshot.entries()) else { return };
        let is_missing = entries.iter().all(|entry| entry.record.zone != self.zone);
        if !std::mem::replace(zone_is_missing, is_missing) && is_missing {
            warn!("no server is in the zone {zone:?}; using the others");
        }
    }

    /// Asks for recent counters, and waits for them only briefly.
    pub(crate) async fn refresh(&self) {
        if let Some(source) = &self.source {
            if source.registry.is_connected() {
                let _ = timeout(SETTINGS_WAIT, source.settings.settled()).await;
            }
            source.directory.refresh().await;
        }
    }

    /// Asks for recent counters, and tells whether a pick need not wait for them.
    pub(crate) fn is_recent(&self) -> bool {
        self.source.as_ref().is_none_or(|Source { registry, directory, settings, .. }| {
            directory.is_recent() && (settings.is_settled() || !registry.is_connected())
        })
    }

    /// Whether every listed server is a plain one with an IP address, to be dialled without TLS.
    pub(crate) fn is_direct(&self) -> bool {
        self.inputs.lock().is_direct
    }

    /// Fires when the list of servers is read anew. A fixed list never is.
    pub(crate) fn changes(&self) -> Option<watch::Receiver<()>> {
        self.source.as_ref().map(|source| source.directory.changes())
    }

    pub(crate) fn setting_changes(&self) -> Option<watch::Receiver<Arc<Document>>> {
        self.source.as_ref().map(|source| source.settings.changes())
    }

    /// The error for as long as the list of servers has never been read.
    pub(crate) fn unknown(&self) -> Option<ConnectError> {
        let Source { registry, directory, .. } = self.source.as_ref()?;
        let error = || {
            let ensemble = registry.service().ensemble().to_string();
            match registry.zookeeper().rejection() {
                Some(cause) => ConnectError::Rejected { ensemble, cause },
                None => ConnectError::NoDirectory { ensemble },
            }
        };
        (!directory.snapshot().is_known()).then(error)
    }

    /// The error for a pick that found nobody to ask.
    pub(crate) fn why_empty(&self) -> ConnectError {
        let Some(Source { registry, directory, .. }) = &self.source else {
            return ConnectError::NoServers { detail: " were given".into() };
        };
        let snapshot = directory.snapshot();
        let (name, ensemble) = (registry.service().name(), registry.service().ensemble());
        let (foreign, ours): (Vec<_>, Vec<_>) =
            snapshot.entries().iter().partition(|entry| !self.cargo.speaks(entry));
        let at_odds = ours.iter().filter(|entry| !self.agrees_on_tls(entry)).count();
        let wanted = if self.cargo.is_frames() { "framed sessions" } else { "plain TCP" };
        let detail = match (at_odds, foreign.len()) {
            (0, 0) => format!(" of {name:?} are up in ZooKeeper at {ensemble}"),
            (0, foreign) => format!(" of {name:?} take {wanted}; {foreign} speak another protocol"),
            _ if self.tls.is_some() => format!(" of {name:?} take TLS; {at_odds} are without it"),
            _ => format!(" of {name:?} take a client without TLS; {at_odds} require it"),
        };
        ConnectError::NoServers { detail }
    }

    /// Whether ZooKeeper is connected, and the age of the directory. A fixed list has neither.
    pub(crate) fn freshness(&self) -> Option<(bool, Option<Duration>)> {
        self.source.as_ref().map(|source| (source.registry.is_connected(), source.directory.age()))
    }

    pub(crate) fn sessions_by_server(&self) -> Vec<(Address, u32)> {
        self.current().sessions().map(|(server, held, _)| (server.clone(), held)).collect()
    }

    pub(crate) fn breakers(&self) -> Vec<(Address, BreakerState)> {
        self.current().sessions().map(|(server, _, state)| (server.clone(), state)).collect()
    }

    pub(crate) async fn close(&self) {
        if let Some(source) = &self.source {
            tokio::join!(source.registry.close(), source.directory.flush());
        }
    }
}

fn listing(Entry { created, record, .. }: &Entry) -> Listing<Address> {
    let Record { connections, weight, ramp, revision, .. } = *record;
    Listing {
        server: record.address.clone(),
        incarnation: *created,
        count: Some(Count { connections, weight, ramp, revision }),
        plain: record.protocol == Protocol::Tcp,
        age: Duration::from_micros(Record::revision_now().saturating_sub(revision)),
        cap: record.max_connections,
        zone: record.zone.clone(),
        draining: record.state != State::Up,
    }
}
