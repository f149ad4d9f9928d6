//! Moving streams off observed programs, at the request of their observers.
//!
//! An observer is not on the data path, so it can only publish how many connections should leave: a
//! [`Shed`](zklb_registry::Shed). This process takes its part of that, asks those streams to leave, and reports back
//! what it has asked, so that the observer counts nobody twice. The streams' clients then reconnect, and are placed
//! like any others.

mod server;
mod signal;

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};
use zklb_log::{info, plural};
use zklb_protocols::{ForeignWarning, Urgency};
use zklb_registry::{Address, Entry, MoverReport, Movers, Record, Shed, Snapshot, State};

use self::server::{Demand, ServerStreams};
pub(super) use self::signal::Signal;
use crate::discovery::Discovery;
use crate::placement::Placer;

/// How often a drain that has no other server to send clients to looks for one again.
const RETRY_BLOCKED_AFTER: Duration = Duration::from_secs(1);
/// How often the work of the streams is reported, to the servers that are balanced by it.
const WORK_REPORTS: Duration = Duration::from_secs(1);

/// The streams of one connector that can be moved.
pub(super) struct Moves {
    table: Mutex<Table>,
    /// Whether the user has consented to moves for balance that can lose something.
    allows_loss: bool,
    /// Wakes the task ahead of time.
    nudge: Notify,
    start: Once,
    /// Warns of the first stream that does not speak its follower's protocol.
    pub(super) foreign_warning: ForeignWarning,
}

#[derive(Default)]
struct Table {
    servers: BTreeMap<Address, ServerStreams>,
    last_number: u64,
    /// Set once this process is stopping, and every stream is to leave.
    stopping: Option<Urgency>,
    /// When the work of the streams is next reported, if any server wants it.
    measure_at: Option<Instant>,
}

/// A stream's place among the [`Moves`].
pub(super) struct Enrolment {
    number: u64,
    pub(super) signal: Arc<Signal>,
}

impl Moves {
    pub(super) fn new(allows_loss: bool) -> Arc<Self> {
        Arc::new(Self {
            table: Mutex::default(),
            allows_loss,
            nudge: Notify::new(),
            start: Once::new(),
            foreign_warning: ForeignWarning::default(),
        })
    }

    /// Joins the service's movers and begins to follow the observers' requests, unless it has already.
    pub(super) fn start(self: &Arc<Self>, placer: &Arc<Placer>, mixes_roles: bool) {
        self.start.call_once(|| {
            let discovery = placer.discovery();
            let report =
                MoverReport { zone: discovery.zone.clone(), mixes_roles, ..MoverReport::default() };
            let (reports, published) = watch::channel(report);
            if let Some(registry) = discovery.source().registry() {
                let membership = Movers::new(registry).join(published);
                let retired = discovery.source().retired();
                placer.dialer.in_background(retired.run_until_cancelled_owned(membership));
            }
            placer.dialer.in_background(self.clone().run(Arc::downgrade(placer), reports));
        });
    }

    /// Adds a stream that is open to `server`.
    pub(super) fn enrol(&self, server: &Address, signal: Signal) -> Enrolment {
        let signal = Arc::new(signal);
        let mut table = self.table.lock();
        table.last_number += 1;
        let number = table.last_number;
        // The task need only wake if the server could be draining without its knowing.
        let is_news = table.servers.get(server).is_none_or(ServerStreams::may_be_overlooked)
            || signal.request().is_some();
        let streams = table.servers.entry(server.clone()).or_default();
        streams.insert(number, signal.clone(), Instant::now());
        if is_news || table.stopping.is_some() {
            self.nudge.notify_one();
        }
        Enrolment { number, signal }
    }

    /// Takes a stream out as it ends. Returns whether the roster still counts it.
    pub(super) fn withdraw(&self, server: &Address, enrolment: &Enrolment) -> bool {
        let mut table = self.table.lock();
        let is_counted = table.servers.get_mut(server).is_none_or(|it| it.remove(enrolment.number));
        if enrolment.signal.request().is_some() {
            self.nudge.notify_one();
        }
        is_counted
    }

    /// Asks every stream to leave, now and from now on.
    pub(super) fn stop(&self, urgency: Urgency) {
        self.table.lock().stopping = Some(urgency);
        self.nudge.notify_one();
    }

    /// Takes in that the servers which could take a stream have changed.
    pub(super) fn reconsider(&self) {
        self.nudge.notify_one();
    }

    /// Runs for as long as `placer` lives. While no server asks for anything, it does not wake.
    async fn run(
        self: Arc<Self>,
        placer: Weak<Placer>,
        reports: watch::Sender<MoverReport>,
    ) -> Option<()> {
        let mut list_changes = placer.upgrade()?.discovery().source().list_changes();
        let mut rng = Rng::new();
        loop {
            let next_at = self.step(&*placer.upgrade()?, &reports, &mut rng);
            let timer = async {
                match next_at {
                    Some(at) => sleep_until(at).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                () = list_changes.next() => {}
                () = self.nudge.notified() => {}
                () = timer => {}
            }
        }
    }

    /// Does what is due for each server, and returns when more will be.
    fn step(
        &self,
        placer: &Placer,
        reports: &watch::Sender<MoverReport>,
        rng: &mut Rng,
    ) -> Option<Instant> {
        let now = Instant::now();
        let discovery = placer.discovery();
        // Two are enough to tell whether any server has an alternative.
        let eligible = Vec::from_iter(discovery.current().eligible().take(2).cloned());
        let snapshot = discovery.source().snapshot();
        let is_bound = discovery.is_bound();
        let mut next_at = None::<Instant>;
        let mut departures = Vec::new();
        let mut finishing = Vec::new();
        let mut asked_for_balance = 0;
        let mut is_blocked = false;

        let mut table = self.table.lock();
        let stopping = table.stopping;
        let mut work = table.measure_at.is_none_or(|at| at <= now).then(Vec::new);
        let mut is_work_wanted = false;
        table.servers.retain(|server, streams| {
            let has_alternative = eligible.iter().any(|other| other != server);
            let entry = entry_of(&snapshot, server, discovery);
            let demand = match (stopping, entry) {
                (Some(urgency), _) => Demand::Stop(urgency),
                (None, Some(entry)) => self.demand_of(&entry.record, is_bound, has_alternative),
                (None, None) => Demand::Unknown,
            };
            let progress = streams.advance(demand, now, rng);
            is_blocked |= matches!(demand, Demand::Blocked) && !streams.is_empty();
            // The few streams of a trim are heavy, so each must go to the least loaded server and not to a random one.
            if !matches!(demand, Demand::Round(Shed { work: Some(_), .. }, _)) {
                asked_for_balance += progress.asked_for_balance;
            }
            if let Some(asked) = progress.completed_round {
                info!("asked {} to leave {server}, to level the load", plural(asked, "client"));
            }
            finishing.extend(std::iter::repeat_n(server.clone(), progress.newly_finishing));
            next_at = next_at.into_iter().chain(progress.next_at).min();
            if let Some(entry) = entry.filter(|it| it.record.work.is_some()) {
                is_work_wanted = true;
                work.iter_mut().for_each(|work| work.extend(streams.measure(&entry.id, now)));
            }
            let report = entry.and_then(|entry| streams.report(&entry.id));
            let is_needed = report.is_some() || !streams.is_empty();
            departures.extend(report);
            is_needed
        });
        if work.is_some() {
            table.measure_at = is_work_wanted.then_some(now + WORK_REPORTS);
        }
        next_at = next_at.into_iter().chain(table.measure_at).min();
        drop(table);

        if asked_for_balance > 0 {
            discovery.roster.lock().expect_reconnects(asked_for_balance, now.into());
        }
        if is_blocked {
            // An idle process reads no counts and probes no server, so it would never learn that one has room again.
            discovery.source().ask_for_counts();
            placer.dialer.probe(discovery.current());
            next_at = next_at.into_iter().chain([now + RETRY_BLOCKED_AFTER]).min();
        }
        // The observer takes these out of its count, so this process must not count them for its picks either.
        finishing.iter().for_each(|server| discovery.roster.lock().closed(server, now.into()));
        reports.send_if_modified(|report| {
            let has_changed =
                report.servers != departures || work.as_ref().is_some_and(|it| *it != report.work);
            report.servers = departures;
            work.into_iter().for_each(|work| report.work = work);
            has_changed
        });
        next_at
    }

    /// What the `record` of a server asks of this process. Under a policy that `is_bound`, or with no alternative to
    /// the server, a client that is sent away would only come back.
    fn demand_of(&self, record: &Record, is_bound: bool, has_alternative: bool) -> Demand {
        match (record.state, record.shed) {
            (State::Up, Some(shed @ Shed { count: Some(count), .. }))
                if !is_bound && has_alternative =>
            {
                let least = if self.allows_loss { Urgency::Prompt } else { Urgency::Lossless };
                Demand::Round(Shed { urgency: shed.urgency.max(least), ..shed }, count)
            }
            (State::Draining | State::Down, Some(shed @ Shed { count: None, .. }))
                if has_alternative =>
            {
                Demand::Drain(shed)
            }
            (State::Draining | State::Down, Some(Shed { count: None, .. })) => Demand::Blocked,
            _ => Demand::None,
        }
    }
}

/// The entry of `server`. One loopback address can be listed for several hosts, of which this process can use one.
fn entry_of<'a>(
    snapshot: &'a Snapshot,
    server: &Address,
    discovery: &Discovery,
) -> Option<&'a Entry> {
    let entries = snapshot.entries();
    let first = entries.partition_point(|entry| entry.record.address < *server);
    let listed = entries[first..].iter().take_while(|entry| entry.record.address == *server);
    listed.filter(|entry| discovery.may_use(entry)).max_by_key(|entry| entry.created)
}
