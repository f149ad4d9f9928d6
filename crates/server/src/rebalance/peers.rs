//! The servers with which this one shares its clients.

use std::time::Duration;

use tokio::time::timeout;
use zklb_balance::{Count, Member, Work};
use zklb_protocols::WorkUnit;
use zklb_registry::{Entry, Peers, Record, Registry, Replication, State as RecordState};

use crate::rebalance::work;
use crate::state::State;
use crate::state::status::Status;
use crate::state::work::{Figure, Unknown};

/// Records that take longer than this to read are too old to act on.
const READ_WITHIN: Duration = Duration::from_secs(2);

/// Reads this server's true count, and a [`sample`] of its peers.
pub(crate) async fn read(
    state: &State,
    registry: &Registry,
    peers: &mut Peers,
    prefers_own_zone: bool,
) -> Option<(Member, Vec<(Member, f64)>)> {
    let sample = sample(state, registry, peers, prefers_own_zone).await?;
    let status = state.counter.status();
    let figure = state.work.is_wanted().then(|| work::measure(state));
    let work = figure.and_then(|Figure { unit, rates }| match rates {
        Ok(rates) => Some(as_work(unit, rates.lasting, rates.recent)),
        Err(Unknown::Failing(least)) => {
            Some(Work { is_lower_bound: true, ..as_work(unit, least.lasting, least.recent) })
        }
        Err(_) => None,
    });
    let own = Member { id: 0, count: staying(status.count, status.leaving), cap: status.cap, work };
    let unit = figure.map(|it| it.unit);
    Some((own, sample.iter().map(|(entry, share)| (member(entry, unit), *share)).collect()))
}

/// Reads a sample of the peers' records. Each comes with the number of servers that it represents.
///
/// Returns `None` if ZooKeeper cannot be relied on: it is away, is slow, or does not list this server.
pub(crate) async fn sample(
    state: &State,
    registry: &Registry,
    peers: &mut Peers,
    prefers_own_zone: bool,
) -> Option<Vec<(Entry, f64)>> {
    if !registry.is_connected() {
        return None;
    }
    let Status { address, replication, keys, .. } = state.counter.status();
    let address = address?;
    let is_peer = |record: &Record| {
        record.address != address
            && record.state == RecordState::Up
            && record.is_counted()
            && Replication::can_share(replication.as_ref(), record.replication.as_ref())
            && record.protocol == state.config.protocol
            && record.keys.is_some() == keys.is_some()
            && record.tls == state.config.tls.is_some()
            && (!prefers_own_zone || record.zone == state.config.zone)
    };
    let sample = timeout(READ_WITHIN, peers.read(is_peer)).await.ok()?.ok()?;
    peers.names().binary_search(&state.znode).ok()?;
    Some(sample)
}

/// Only a figure of work in this server's own `unit` can be compared.
fn member(Entry { created, record, .. }: &Entry, unit: Option<WorkUnit>) -> Member {
    let figure = record.work.filter(|it| Some(it.unit) == unit);
    Member {
        id: *created,
        count: staying(record.count(), record.leaving),
        cap: record.cap_on_load().unwrap_or(u32::MAX),
        work: figure.and_then(|it| it.rate.map(|rate| as_work(it.unit, rate.into(), rate.into()))),
    }
}

fn as_work(unit: WorkUnit, lasting: f64, recent: f64) -> Work {
    Work { lasting: lasting / unit.floor(), recent: recent / unit.floor(), is_lower_bound: false }
}

/// Leaves out the clients that have been asked to leave. They may have their next connection already, and must not
/// count twice.
fn staying(count: Count, leaving: u32) -> Count {
    Count { connections: count.connections.saturating_sub(leaving), ..count }
}
