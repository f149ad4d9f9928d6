//! Service discovery: keeps a client's roster and settings in step with ZooKeeper, or with a fixed list.
//!
//! The registry's directory watches the children of the service's folder, and reads the records when those change or
//! when there is a pick to make. It does not watch the counts, because every write would then wake every client. A
//! client whose sessions are all where they belong reads nothing.
//!
//! Nothing is pushed into the roster. Whoever needs it calls [`Discovery::current`], which applies any new snapshot,
//! sample or settings first. The locks are taken in this order: the roster, the inputs, the effective settings.

pub(crate) mod filter;
pub(crate) mod open_streams;
pub(crate) mod roster;
mod settings;
mod source;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;
use zklb_balance::{BreakerMode, BreakerState, ClockOffset, Listing, Policy, Roster};
use zklb_log::warn;
use zklb_registry::settings::ClientSettings;
use zklb_registry::{
    Address, Document, Entry, ListenerMembership, Locality, Protocol, Snapshot, State,
};

use self::filter::{Filter, Mode};
use self::open_streams::OpenStreams;
use self::roster::{Locked, SharedRoster};
use self::settings::EffectiveSettings;
use self::source::{Registered, Source};
use crate::builder::{Builder, Servers};
use crate::error::ConnectError;

/// The most characters of an outage's cause that an error repeats.
const MAX_CAUSE: usize = 200;

pub(crate) struct Discovery {
    pub(crate) roster: SharedRoster,
    pub(crate) zone: Option<String>,
    /// Locked after the roster.
    pub(crate) open_streams: OpenStreams,
    source: Source,
    filter: Filter,
    /// The settings as the application gave them, before live settings overrule them.
    own: ClientSettings,
    /// Locked after the roster.
    inputs: Mutex<Inputs>,
    /// Locked after the inputs.
    effective: RwLock<EffectiveSettings>,
}

/// The clock of each listed plain server.
type Clocks = BTreeMap<Address, ClockOffset>;

/// What was last applied to the roster, and what follows from it.
#[derive(Default)]
struct Inputs {
    snapshot: Arc<Snapshot>,
    sample: Arc<Snapshot>,
    settings: Arc<Document>,
    forced: HashMap<Address, BreakerMode>,
    clocks: Clocks,
    /// If this is set, any other server is taken to be draining.
    only: Option<BTreeSet<Address>>,
    zone_is_missing: bool,
    skips_loopback: bool,
    is_direct: bool,
}

impl Discovery {
    pub(crate) fn new(
        Builder { servers, tls, zone, cache_file, ports, settings }: Builder,
        mode: Mode,
    ) -> Self {
        let locality = match &servers {
            Servers::Registered(service) => Some(Locality::new(service.ensemble())),
            Servers::Fixed(_) => None,
        };
        let filter = Filter { mode, tls: tls.is_some(), locality };
        let effective = EffectiveSettings::new(settings.clone(), None);
        let mut roster = Roster::new(zone.clone());
        let mut inputs = Inputs::default();
        let now = Instant::now().into();
        roster.set_rules(effective.rules());
        let source = match servers {
            Servers::Registered(service) => {
                Source::open(service, cache_file, (!filter.is_framed()).then_some(ports))
            }
            Servers::Fixed(addresses) => {
                if zone.is_some() || cache_file.is_some() {
                    warn!("with a fixed list of servers, a zone or a cache file has no effect");
                }
                inputs.is_direct =
                    !filter.tls && addresses.iter().all(|server| server.host().ip().is_some());
                let listing =
                    |server| Listing { plain: !filter.is_framed(), ..Listing::new(server) };
                roster.list(addresses.into_iter().map(listing), now);
                roster.set_modes(|_| settings.breaker, now);
                Source::Fixed
            }
        };
        Self {
            roster: SharedRoster::new(roster),
            zone,
            open_streams: OpenStreams::default(),
            source,
            filter,
            own: settings,
            inputs: inputs.into(),
            effective: effective.into(),
        }
    }

    pub(crate) fn source(&self) -> &Source {
        &self.source
    }

    /// The service's name, to put in hellos. It is empty for a fixed list, whose servers are not asked to prove
    /// their service.
    pub(crate) fn service(&self) -> &str {
        self.source.registered().map_or("", |it| it.registry.service().name())
    }

    /// Whether this client could use the server of `entry`, if that were up.
    pub(crate) fn may_use(&self, entry: &Entry) -> bool {
        self.filter.passes(entry)
    }

    pub(crate) fn settings<T>(&self, read: impl FnOnce(&EffectiveSettings) -> T) -> T {
        read(&self.effective.read())
    }

    /// Whether sessions are tied to their servers, by the policy or by a fixed list of one, so that none would move
    /// for balance.
    pub(crate) fn is_bound(&self) -> bool {
        let roster = self.roster.lock();
        roster.rules().policy != Policy::LeastConnections
            || self.source.is_fixed() && roster.sessions().count() == 1
    }

    /// Whether every listed server is a plain one with an IP address, to be dialled without TLS.
    pub(crate) fn is_direct(&self) -> bool {
        self.inputs.lock().is_direct
    }

    /// Whether picks are made from the cache file, because ZooKeeper has yet to answer.
    pub(crate) fn is_guessing(&self) -> bool {
        self.guess().is_some()
    }

    /// Only under least connections can a server tell whether a guess is as good as a pick. Nor does it know
    /// whether the list lacks a server in the client's zone.
    fn guess(&self) -> Option<Arc<Snapshot>> {
        let may_guess = self.filter.is_framed()
            && self.own.policy == Policy::LeastConnections
            && self.zone.is_none();
        self.source.registered().filter(|_| may_guess)?.directory.guess()
    }

    /// Locks the roster, and brings it up to the latest snapshot and settings.
    pub(crate) fn current(&self) -> Locked<'_> {
        let mut roster = self.roster.lock();
        if let Some(Registered { directory, settings, listeners, .. }) = self.source.registered() {
            roster.set_listener_count(listeners.as_ref().and_then(ListenerMembership::size));
            // The sample is read first, so that the list is no older than it.
            let sample = directory.sample();
            let snapshot = self.guess().unwrap_or_else(|| directory.snapshot());
            let settings = settings.get();
            let mut inputs = self.inputs.lock();
            let has_new_list = !Arc::ptr_eq(&snapshot, &inputs.snapshot);
            let has_new_settings = !Arc::ptr_eq(&settings, &inputs.settings);
            let has_new_sample = !Arc::ptr_eq(&sample, &inputs.sample);
            let was_cached = inputs.snapshot.is_cached();
            inputs.snapshot = snapshot;
            inputs.sample = sample;
            inputs.settings = settings;
            if has_new_list {
                self.apply_list(&mut roster, &mut inputs);
                if was_cached {
                    roster.forget_vanished_plain();
                }
            }
            if has_new_sample && !Arc::ptr_eq(&inputs.sample, &inputs.snapshot) {
                let Inputs { sample, clocks, .. } = &mut *inputs;
                let now = Instant::now().into();
                let usable = sample.entries().iter().filter(|it| self.filter.passes(it));
                roster.sample(usable.map(|entry| listing(entry, clocks, now)), now);
            }
            if has_new_settings {
                let values = self.own.overruled_by(inputs.settings.for_service());
                let mut effective = self.effective.write();
                *effective = EffectiveSettings::new(values, effective.bulkhead.take());
                roster.set_rules(effective.rules());
            }
            if has_new_list || has_new_settings {
                self.set_modes(&mut roster, &inputs);
            }
        }
        roster.tick(Instant::now().into(), |server| self.open_streams.any_to(server));
        roster
    }

    fn apply_list(&self, roster: &mut Roster<Address>, inputs: &mut Inputs) {
        let entries = inputs.snapshot.entries();
        let mut usable = Vec::from_iter(entries.iter().filter(|entry| self.filter.passes(entry)));
        // Two records of one loopback address can both pass, if only one of them names its host. The newer counts.
        usable.sort_by_key(|entry| (&entry.record.address, Reverse(entry.created)));
        usable.dedup_by_key(|entry| &entry.record.address);
        let now = Instant::now().into();
        inputs.clocks.retain(|server, _| {
            entries.binary_search_by_key(&server, |it| &it.record.address).is_ok()
        });
        let is_wanted = |server: &_| inputs.only.as_ref().is_none_or(|only| only.contains(server));
        let listings = usable.iter().map(|entry| listing(entry, &mut inputs.clocks, now));
        roster.list(
            listings.map(|it| Listing { draining: it.draining || !is_wanted(&it.server), ..it }),
            now,
        );
        for Entry { record, .. } in &usable {
            if record.last_resort && is_wanted(&record.address) {
                roster.keep_as_last_resort(&record.address);
            }
        }

        let is_direct = |Entry { record, .. }: &Entry| {
            record.protocol == Protocol::Tcp && record.address.host().ip().is_some()
        };
        inputs.is_direct =
            !self.filter.is_framed() && !self.filter.tls && usable.into_iter().all(is_direct);

        let skipped = self.filter.explain_loopback(entries);
        if let Some(cause) = skipped.as_ref().filter(|_| !inputs.skips_loopback) {
            warn!("skipping a server of {:?}: {cause}", self.service());
        }
        inputs.skips_loopback = skipped.is_some();

        // A misspelt zone would otherwise go unnoticed.
        if let (Some(zone), [_, ..]) = (&self.zone, entries) {
            let is_missing = entries.iter().all(|entry| entry.record.zone != self.zone);
            if !std::mem::replace(&mut inputs.zone_is_missing, is_missing) && is_missing {
                warn!("no server is in the zone {zone:?}; using the others");
            }
        }
    }

    /// Has new connections go only to `servers`, from now until the next call.
    pub(crate) fn restrict_to(&self, servers: BTreeSet<Address>) {
        let mut roster = self.current();
        let mut inputs = self.inputs.lock();
        inputs.only = Some(servers);
        if inputs.snapshot.is_known() {
            self.apply_list(&mut roster, &mut inputs);
        }
    }

    /// Whether this client could dial `server`, which is not listed.
    pub(crate) fn may_dial(&self, server: &Address) -> bool {
        self.filter.may_dial(server)
    }

    /// The programs that are down, and whose observers ask that the streams to them be reset.
    pub(crate) fn closed_servers(&self) -> Vec<Address> {
        let snapshot = self.source.snapshot();
        let is_closed = |entry: &&Entry| {
            entry.record.down.as_ref().is_some_and(|it| it.close && entry.record.observed)
                && self.filter.passes(entry)
        };
        snapshot.entries().iter().filter(is_closed).map(|it| it.record.address.clone()).collect()
    }

    pub(crate) fn force_breaker(&self, server: &Address, mode: BreakerMode) {
        let mut roster = self.roster.lock();
        let mut inputs = self.inputs.lock();
        inputs.forced.insert(server.clone(), mode);
        self.set_modes(&mut roster, &inputs);
    }

    fn set_modes(&self, roster: &mut Roster<Address>, Inputs { settings, forced, .. }: &Inputs) {
        let own = |server: &Address| forced.get(server).copied().unwrap_or(self.own.breaker);
        let mode = |server: &_| settings.for_server(server).breaker.unwrap_or_else(|| own(server));
        roster.set_modes(mode, Instant::now().into());
    }

    /// The error for a pick that found no server to ask.
    pub(crate) fn why_empty(&self) -> ConnectError {
        let Some(Registered { registry, directory, .. }) = self.source.registered() else {
            return ConnectError::NoServers { detail: "were given".into() };
        };
        let name = registry.service().name();
        let ensemble = registry.service().ensemble();
        let snapshot = directory.snapshot();
        let outage = |Entry { record, .. }: &Entry| {
            let cause = record.down.as_ref()?.cause.escape_debug().take(MAX_CAUSE);
            Some(format!("are up; {} is down: {}", record.address, String::from_iter(cause)))
        };
        let usable = || snapshot.entries().iter().filter(|entry| self.filter.passes(entry));
        let cause = usable().find_map(outage).or_else(|| self.filter.explain(snapshot.entries()));
        let cause = cause.unwrap_or_else(|| format!("are up in ZooKeeper at {ensemble}"));
        ConnectError::NoServers { detail: format!("of {name:?} {cause}") }
    }

    pub(crate) fn sessions_by_server(&self) -> Vec<(Address, u32)> {
        self.current().sessions().map(|(server, held, _)| (server.clone(), held)).collect()
    }

    pub(crate) fn breakers(&self) -> Vec<(Address, BreakerState)> {
        self.current().sessions().map(|(server, _, state)| (server.clone(), state)).collect()
    }
}

fn listing(
    Entry { created, record, .. }: &Entry,
    clocks: &mut Clocks,
    now: std::time::Instant,
) -> Listing<Address> {
    let plain = record.protocol == Protocol::Tcp;
    let age =
        plain.then(|| clocks.entry(record.address.clone()).or_default().age(record.revision, now));
    Listing {
        server: record.address.clone(),
        incarnation: *created,
        count: Some(record.count()),
        plain,
        age: age.unwrap_or_default(),
        cap: record.cap_on_load(),
        surplus: record.surplus(),
        zone: record.zone.clone(),
        draining: record.state != State::Up,
        is_expected_back: record.down.as_ref().is_some_and(|it| !it.draining && !it.standby),
    }
}
