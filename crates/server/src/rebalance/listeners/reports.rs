//! What the movers say of one server: which of its connections they have asked to leave.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use zklb_log::warn;
use zklb_net::Backoff;
use zklb_protocols::{Rates, WorkUnit};
use zklb_registry::{Departures, MeasuredWork, MoverReport, Movers, Shed};

use crate::state::State;

/// How often the reports are read while nothing is leaving, to learn whether any mover is left.
const IDLE_READS: Duration = Duration::from_secs(60);
/// For how long the reports are read at every review after the last one that told of a departure. That bridges the
/// upgrade of a listener, and a connection that stays open though it seemed to have closed.
const FOLLOW_UP: Duration = Duration::from_secs(10);
/// Under balancing by work, the reports are read as often as this for each mover, within the two bounds below.
const WORK_READS_PER_MOVER: Duration = Duration::from_millis(100);
const QUICKEST_WORK_READS: Duration = Duration::from_millis(800);
const SLOWEST_WORK_READS: Duration = Duration::from_secs(5);

/// Reads what the movers say of this server, and corrects its count by that.
pub(super) struct Reports<'a> {
    state: &'a State,
    movers: &'a Movers,
    /// Whether the last read found any mover.
    pub(super) has_movers: bool,
    /// Whether most of the movers that use this server keep to its zone.
    pub(super) is_zoned: bool,
    /// Whether any mover could take connections from a database's primary to its replicas.
    pub(super) mixes_roles: bool,
    mover_count: u32,
    follow_until: Instant,
    read_at: Instant,
}

impl<'a> Reports<'a> {
    pub(super) fn new(state: &'a State, movers: &'a Movers) -> Self {
        let now = Instant::now();
        Self {
            state,
            movers,
            has_movers: false,
            is_zoned: false,
            mixes_roles: false,
            mover_count: 0,
            follow_until: now,
            read_at: now,
        }
    }

    /// Has the reports read at every review for a while.
    pub(super) fn follow(&mut self) {
        self.follow_until = Instant::now() + FOLLOW_UP;
    }

    pub(super) fn is_due(&self, is_by_work: bool) -> bool {
        let work_reads = (WORK_READS_PER_MOVER * self.mover_count)
            .clamp(QUICKEST_WORK_READS, SLOWEST_WORK_READS);
        let period = if is_by_work { work_reads } else { IDLE_READS };
        Instant::now() < self.follow_until || self.read_at.elapsed() >= period
    }

    /// Returns how many connections have been asked in `round`, or `None` if no mover is left. It waits for ZooKeeper.
    pub(super) async fn read(&mut self, round: Option<Shed>) -> Option<u32> {
        let mut backoff = Backoff::default();
        let reports = loop {
            match self.movers.read().await {
                Ok(reports) => break reports,
                Err(error) => warn!("cannot read what the listeners have moved: {error}"),
            }
            sleep(backoff.next_pause()).await;
        };
        self.read_at = Instant::now();
        self.has_movers = !reports.is_empty();
        self.mover_count = reports.len() as u32;
        self.mixes_roles = reports.iter().any(|it| it.mixes_roles);
        // A mover that prefers another zone holds next to nothing here, and so has no say.
        let in_zone = |zone: &Option<String>| reports.iter().filter(|it| it.zone == *zone).count();
        self.is_zoned = in_zone(&self.state.config.zone) > in_zone(&None);

        let Departures { asked, leaving, finishing, .. } =
            total(&reports, &self.state.znode, round);
        self.state.counter.set_departures(leaving, finishing);
        let staying = self.state.counter.count().connections.saturating_sub(leaving);
        self.state.work.set_of_listeners(total_work(&reports, &self.state.znode, staying));
        if asked > 0 || leaving > 0 || finishing > 0 {
            self.follow();
        }
        self.has_movers.then_some(asked)
    }
}

/// Adds up what the movers say of the server whose record is `znode`. Only those that were asked in `round` count as
/// asked.
fn total(reports: &[MoverReport], znode: &str, round: Option<Shed>) -> Departures {
    let own = reports.iter().flat_map(|report| &report.servers).filter(|it| it.server == znode);
    own.fold(Departures::default(), |mut total, departures| {
        if let Some(round) = round.filter(|it| it.round == departures.round) {
            total.asked = total.asked.saturating_add(departures.asked).min(round.of);
        }
        total.leaving = total.leaving.saturating_add(departures.leaving);
        total.finishing = total.finishing.saturating_add(departures.finishing);
        total
    })
}

/// The work that the movers have measured on that server. `None` unless it covers half of the server's `connections`.
fn total_work(reports: &[MoverReport], znode: &str, connections: u32) -> Option<(WorkUnit, Rates)> {
    let is_sound = |it: &&MeasuredWork| it.server == znode && it.rates.is_sound();
    let own = || reports.iter().flat_map(|report| &report.work).filter(is_sound);
    let unit = own().max_by_key(|it| it.connections)?.unit;
    let comparable = || own().filter(|it| it.unit == unit);
    let measured: u64 = comparable().map(|it| u64::from(it.connections)).sum();
    (2 * measured >= connections.into()).then(|| (unit, comparable().map(|it| it.rates).sum()))
}
