//! What all the connections and tasks of a server share.

pub(crate) mod counter;
pub(crate) mod directives;
pub(crate) mod keys;
pub(crate) mod memory;
pub(crate) mod metrics;
pub(crate) mod offer;
pub(crate) mod probes;
pub(crate) mod request_limit;
pub(crate) mod spares;
pub(crate) mod status;
pub(crate) mod table;
pub(crate) mod term;
pub(crate) mod traffic;
mod warm_up;
pub(crate) mod work;

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use zklb_balance::{Count, GuessCheck};
use zklb_log::access::{self, Arrival, Connection, Ending, Volume};
use zklb_log::{info, plural, warn};
use zklb_net::sys::{self, DescriptorBudget, TcpListener};
use zklb_protocols::ForeignWarning;
use zklb_registry::settings::ServerSettings;
use zklb_registry::{Address, Protocol, Registry};
use zklb_wire::{Ask, Reason};

use self::counter::{ConnectionCounter, Counted};
use self::directives::{Directives, OutageKind};
use self::keys::KeyService;
use self::memory::MemoryBudget;
use self::metrics::{Event, Metrics};
use self::probes::Probes;
use self::request_limit::RequestLimit;
use self::spares::Spares;
use self::status::{Health, Status};
use self::table::SessionTable;
use self::term::Term;
use self::traffic::Traffic;
use self::work::WorkSources;
use crate::builder::Builder;
use crate::stage::Stage;

#[derive(Debug)]
pub(crate) struct State {
    /// The settings as the application gave them.
    pub(crate) config: Builder,
    directives: watch::Sender<Directives>,
    /// `None` if the server has no connections of its own.
    pub(crate) descriptors: Option<DescriptorBudget>,
    pub(crate) counter: Arc<ConnectionCounter>,
    pub(crate) table: Arc<SessionTable>,
    /// The server's listening socket, while that is open.
    pub(crate) port: Mutex<Weak<TcpListener>>,
    /// Set once the server has the address that it will serve on.
    pub(crate) is_listening: AtomicBool,
    pub(crate) spares: Spares,
    pub(crate) guesses: Mutex<GuessCheck>,
    pub(crate) probes: Mutex<Probes>,
    pub(crate) request_limit: RequestLimit,
    pub(crate) memory: Arc<MemoryBudget>,
    /// Cancelled when it is time to say goodbye to the sessions that have not moved.
    pub(crate) stopping: CancellationToken,
    /// Set while an active/standby server leads.
    pub(crate) term: Mutex<Option<Term>>,
    pub(crate) registry: Option<Registry>,
    /// Set if the server serves keys, until it has stopped.
    pub(crate) keys: Mutex<Option<Arc<dyn KeyService>>>,
    /// The name of the server's record.
    pub(crate) znode: String,
    /// The address that the server advertises. It is known before ZooKeeper has answered, unlike the one in the
    /// counter.
    pub(crate) advertised: watch::Sender<Option<Address>>,
    /// Whether clients that have no other server may still use this one while it stops.
    pub(crate) is_last_resort: Arc<AtomicBool>,
    /// Set once the record has been in ZooKeeper.
    pub(crate) registered: AtomicBool,
    /// Set once no predecessor's record is left.
    pub(crate) has_replaced_record: AtomicBool,
    /// Warns of the first stream that does not speak the server's protocol.
    pub(crate) foreign_warning: ForeignWarning,
    pub(crate) metrics: Metrics,
    pub(crate) traffic: Traffic,
    pub(crate) work: WorkSources,
    /// When the server was made. The heartbeat timers of all sessions are aligned to this moment.
    pub(crate) started: Instant,
}

/// Stops the server and gives up what it holds in ZooKeeper when dropped. `State` cannot do that in its own drop,
/// because a [`Monitor`](crate::Monitor) may keep it alive.
#[derive(Debug)]
pub(crate) struct StopGuard(pub(crate) Arc<State>);

impl Drop for StopGuard {
    fn drop(&mut self) {
        let state = &self.0;
        state.update_directives(|directives| _ = directives.stop.get_or_insert_with(Instant::now));
        state.stopping.cancel();
        if let Some(registry) = &state.registry {
            registry.zookeeper().begin_close();
        }
        if let Some(term) = state.term.lock().take() {
            term.ended.cancel();
        }
        let keys = state.keys.lock().take();
        keys.iter().for_each(|keys| keys.abort());
    }
}

impl State {
    pub(crate) fn new(config: Builder, descriptors: Option<DescriptorBudget>) -> Arc<Self> {
        let settings = config.settings;
        let request_limit = RequestLimit::default();
        request_limit.set(settings.max_requests);
        let cap = cap(settings.max_connections, descriptors.as_ref());
        let mut status = Status::new(config.protocol, cap, settings.weight, config.ha);
        if config.is_checked {
            status.health = Health::Unknown;
        }
        let predecessor = config.predecessor.as_ref();
        let id = predecessor.map_or_else(|| sys::unique_id().to_string(), |it| it.id.clone());
        let probes = Probes::resume(predecessor.and_then(|it| it.probe_period), Instant::now());
        Arc::new(Self {
            directives: watch::Sender::new(Directives::new(settings, config.first_stage)),
            descriptors,
            counter: ConnectionCounter::new(status),
            table: Arc::default(),
            port: Mutex::default(),
            is_listening: AtomicBool::new(false),
            spares: Spares::default(),
            guesses: Mutex::default(),
            probes: probes.into(),
            request_limit,
            memory: MemoryBudget::new(config.max_buffered),
            stopping: CancellationToken::new(),
            term: Mutex::default(),
            registry: config.service.clone().map(Registry::open),
            keys: Mutex::default(),
            znode: id,
            advertised: watch::Sender::new(None),
            is_last_resort: Arc::default(),
            registered: AtomicBool::new(false),
            has_replaced_record: AtomicBool::new(false),
            foreign_warning: ForeignWarning::default(),
            metrics: Metrics::default(),
            traffic: Traffic::new(Instant::now()),
            work: WorkSources::default(),
            started: Instant::now(),
            config,
        })
    }

    /// The service's name, which is empty without ZooKeeper.
    pub(crate) fn service(&self) -> &str {
        self.config.service.as_ref().map_or("", |service| service.name())
    }

    /// Whether this server is in the `zone` that a hello prefers.
    pub(crate) fn is_in_zone(&self, zone: &str) -> bool {
        !zone.is_empty() && self.config.zone.as_deref() == Some(zone)
    }

    /// Counts bytes that have passed on any of the server's connections.
    pub(crate) fn count_bytes(&self, volume: Volume) {
        if volume != Volume::default() {
            self.traffic.add(volume);
            self.metrics.record(Event::Passed(volume));
        }
    }

    /// Brings the traffic figure in the server's record up to date.
    pub(crate) fn review_traffic(&self) {
        self.counter
            .set_traffic(self.traffic.review(self.counter.status().traffic, Instant::now()));
    }

    /// Counts a connection in, if the server takes it.
    pub(crate) fn admit(&self, ask: Ask) -> Result<(Counted, Count), Reason> {
        self.counter.admit(ask, self.descriptor_room())
    }

    /// What stands in for the `ask` of a client that knows no counts.
    pub(crate) fn check_guess(&self, ask: Ask) -> Ask {
        let is_listed = self.registered.load(Ordering::Relaxed)
            && self.registry.as_ref().is_some_and(Registry::is_connected);
        let is_empty = is_listed && self.counter.count().connections == 0;
        let ceiling = self.guesses.lock().ceiling(ask.ceiling(), is_empty, Instant::now().into());
        match ask {
            Ask::Session { .. } => Ask::Session { ceiling },
            Ask::Seat { .. } => Ask::Seat { ceiling },
        }
    }

    /// Counts in a session whose key this server owns. It has nowhere else to go, so only the cap can keep it out.
    pub(crate) fn admit_to_key(&self) -> Result<(Counted, Count), Reason> {
        self.counter.admit_if(|status| status.check_cap(self.descriptor_room()))
    }

    fn descriptor_room(&self) -> u32 {
        self.descriptors.as_ref().map_or(u32::MAX, DescriptorBudget::room)
    }

    pub(crate) fn keys(&self) -> Option<Arc<dyn KeyService>> {
        self.keys.lock().clone()
    }

    /// Takes in the outcome of a health check.
    pub(crate) fn set_health(&self, health: Health) {
        let outage = health.outage();
        let closes_streams = outage.is_some_and(|it| it.close);
        let kind =
            outage.map(|it| if it.announced { OutageKind::Announced } else { OutageKind::Failure });
        self.update_directives(|directives| directives.outage = kind);
        self.counter.set_health(health);
        if closes_streams {
            self.table.close_all();
        }
    }

    /// Counts and logs a connection that is turned away.
    pub(crate) fn note_refusal(&self, arrival: Arrival, reason: Reason) {
        self.metrics.record(Event::Refused(reason));
        // These refusals are normal steps of a pick, after which the client goes on to another server.
        if !matches!(reason, Reason::AboveCeiling | Reason::Redirect) {
            let attempt = Connection::unserved(self.service(), arrival);
            access::record(&attempt, Ending::Refused(reason.name()));
        }
    }

    /// The values in force, live settings included.
    pub(crate) fn settings(&self) -> ServerSettings {
        self.directives.borrow().settings
    }

    pub(crate) fn directives(&self) -> watch::Receiver<Directives> {
        self.directives.subscribe()
    }

    pub(crate) fn stage(&self) -> Stage {
        self.directives.borrow().stage
    }

    /// Waits for a stage that meets `condition`.
    pub(crate) async fn until_stage(&self, condition: impl Fn(Stage) -> bool) {
        let _ = self.directives().wait_for(|now| condition(now.stage)).await;
    }

    /// Whether the record and any drain order are this server's, and not a predecessor's or a successor's.
    pub(crate) fn is_incumbent(&self) -> bool {
        matches!(self.stage(), Stage::Serving | Stage::Paused)
    }

    /// How long the server's predecessors had served when it began.
    pub(crate) fn inherited_age(&self) -> Duration {
        self.config.predecessor.as_ref().map_or(Duration::ZERO, |it| it.age)
    }

    /// Changes the directives, and applies the new ones to the counter and the request limit.
    pub(crate) fn update_directives(&self, change: impl FnOnce(&mut Directives)) {
        self.directives.send_if_modified(|directives| {
            let before = *directives;
            change(directives);
            let settings = directives.settings;
            if settings != before.settings {
                let cap = cap(settings.max_connections, self.descriptors.as_ref());
                self.counter.resize(cap, settings.weight);
                self.request_limit.set(settings.max_requests);
            }
            if !directives.is_withdrawing() || directives.stop.is_some() {
                self.counter.set_admits_until(None);
            } else if !before.is_withdrawing() {
                let delay = self.drain_delay(directives.stage);
                self.counter.set_admits_until((!delay.is_zero()).then(|| Instant::now() + delay));
            }
            self.counter.set_handing_over(directives.stage >= Stage::Paused);
            self.counter.set_draining(directives.is_draining(), directives.drain.is_some());
            *directives != before
        });
    }

    /// How long the server goes on admitting if it turns unready now. A client that sends a hello needs no such time,
    /// and no standby admits until an active server has gone.
    pub(crate) fn drain_delay(&self, stage: Stage) -> Duration {
        match stage {
            _ if self.config.protocol != Protocol::Tcp || self.config.ha => Duration::ZERO,
            Stage::Preparing => {
                self.config.predecessor.as_ref().map_or(Duration::ZERO, |it| it.admits_for)
            }
            Stage::Serving | Stage::Paused if self.counter.status().is_down() => Duration::ZERO,
            Stage::Serving | Stage::Paused => self
                .config
                .drain_delay
                .unwrap_or_else(|| self.probes.lock().time_to_notice(Instant::now())),
            Stage::Retired | Stage::Replaced => Duration::ZERO,
        }
    }

    /// Begins the final drain, unless it has begun, and returns the time at which it began.
    pub(crate) fn begin_stop(&self) -> Instant {
        let mut began = Instant::now();
        if self.is_incumbent() && self.directives.borrow().stop.is_none() {
            info!(
                "stopping, with {} to drain",
                plural(self.counter.count().connections, "session")
            );
        }
        self.update_directives(|directives| began = *directives.stop.get_or_insert(began));
        began
    }

    /// The term in which a connection is admitted now. A server that is not active/standby has none.
    pub(crate) fn current_term(&self) -> Result<Option<Term>, Reason> {
        let leading = || self.term.lock().clone().filter(|term| term.leadership.is_leader());
        self.config.ha.then(|| leading().ok_or(Reason::NotLeader)).transpose()
    }
}

fn cap(wanted: NonZeroU32, descriptors: Option<&DescriptorBudget>) -> u32 {
    let allowed = descriptors.map_or(u32::MAX, DescriptorBudget::max_admitted);
    if wanted.get() > allowed && wanted != NonZeroU32::MAX {
        warn!("the limit on open files allows {allowed} sessions, not {wanted}");
    }
    wanted.get().min(allowed)
}
