//! The connections that have not finished their hello, and which of them is evicted when there is no room for more.
//!
//! This defends against slowloris attacks. A real client sends its hello at once, and one that stalls keeps its slot
//! only until the slot is needed. The first to be evicted is the oldest connection of the source address that has the
//! most.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// A connection is not evicted before it has waited this long, or a burst of real clients would evict each other.
const GRACE: Duration = Duration::from_millis(200);
/// A source that has stalled gets no grace for this long. The server accepts nobody while it waits for a grace to end,
/// so one source could otherwise keep the kernel's backlog full.
const PENALTY: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct PendingHandshakes(Mutex<Waiting>);

#[derive(Debug, Default)]
struct Waiting {
    /// Each source's connections, in order of arrival.
    by_source: BTreeMap<IpAddr, BTreeMap<u64, (Instant, CancellationToken)>>,
    len: usize,
    arrivals: u64,
    /// The last source whose connection has outlasted its grace, and when that was.
    stalled: Option<(IpAddr, Instant)>,
}

impl PendingHandshakes {
    pub(crate) fn len(&self) -> usize {
        self.0.lock().len
    }

    pub(crate) fn enter(self: &Arc<Self>, peer: IpAddr, now: Instant) -> PendingSlot {
        let mut waiting = self.0.lock();
        let source = source(peer);
        let evicted = CancellationToken::new();
        waiting.len += 1;
        waiting.arrivals += 1;
        let number = waiting.arrivals;
        waiting.by_source.entry(source).or_default().insert(number, (now, evicted.clone()));
        PendingSlot { pending: self.clone(), source, number, evicted }
    }

    /// Tells one connection to close, if its grace is over, and returns its source. It keeps its slot until it has
    /// closed.
    pub(crate) fn evict(&self, now: Instant) -> Option<IpAddr> {
        let Waiting { by_source, stalled, .. } = &mut *self.0.lock();
        let oldest = by_source.iter().filter_map(|(source, connections)| {
            let (since, evicted) = connections.values().next()?;
            Some(((connections.len(), now.duration_since(*since)), source, evicted))
        });
        let ((_, waited), source, evicted) = oldest.max_by_key(|(rank, ..)| *rank)?;
        if waited >= GRACE {
            *stalled = Some((*source, now));
        }
        let has_no_grace = stalled.is_some_and(|(it, at)| it == *source && now < at + PENALTY);
        has_no_grace.then(|| evicted.cancel()).map(|()| *source)
    }
}

/// The address under which `peer` is counted. An IPv6 /64 is one address, because one machine can own all of it.
fn source(peer: IpAddr) -> IpAddr {
    match peer.to_canonical() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        ip => ip,
    }
}

/// A connection is pending until this is dropped.
#[derive(Debug)]
pub(crate) struct PendingSlot {
    pending: Arc<PendingHandshakes>,
    source: IpAddr,
    number: u64,
    evicted: CancellationToken,
}

impl PendingSlot {
    /// Gives the slot up for the time that `work` takes.
    pub(crate) async fn vacate_during<T>(self, work: impl Future<Output = T>) -> (Self, T) {
        let (pending, source) = (self.pending.clone(), self.source);
        drop(self);
        let outcome = work.await;
        (pending.enter(source, Instant::now()), outcome)
    }

    pub(crate) async fn unless_evicted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.evicted.run_until_cancelled(work).await
    }
}

impl Drop for PendingSlot {
    fn drop(&mut self) {
        let Waiting { by_source, len, .. } = &mut *self.pending.0.lock();
        *len -= 1;
        if let Some(connections) = by_source.get_mut(&self.source)
            && connections.remove(&self.number).is_some()
            && connections.is_empty()
        {
            by_source.remove(&self.source);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_of_the_busiest_source_goes_and_only_after_its_grace() {
        let pending = Arc::<PendingHandshakes>::default();
        let start = Instant::now();
        let enter =
            |(peer, turn): (&str, u32)| pending.enter(peer.parse().unwrap(), start + GRACE * turn);
        let mut slots = Vec::from([("10.0.0.1", 0), ("fd00::1", 1), ("fd00::2", 2)].map(enter));
        let told = |slots: &[PendingSlot]| {
            Vec::from_iter(slots.iter().map(|place| place.evicted.is_cancelled()))
        };

        assert_eq!(pending.evict(start + GRACE * 3 / 2), None);
        assert_eq!(pending.evict(start + GRACE * 2), "fd00::".parse().ok());
        assert_eq!(told(&slots), [false, true, false]);

        slots.remove(1);
        pending.evict(start + GRACE * 9);
        assert_eq!(told(&slots), [true, false]);
        drop(slots);
        assert!(pending.len() == 0 && pending.0.lock().by_source.is_empty());
    }

    #[test]
    fn a_source_that_has_just_stalled_has_no_grace() {
        let pending = Arc::<PendingHandshakes>::default();
        let start = Instant::now();
        let goes = |peer: &str, entered, now| {
            let _slot = pending.enter(peer.parse().unwrap(), start + entered);
            pending.evict(start + now).is_some()
        };
        assert!(goes("10.0.0.1", Duration::ZERO, GRACE));
        assert!(goes("10.0.0.1", GRACE, GRACE));
        assert!(!goes("10.0.0.2", GRACE, GRACE));
        assert!(!goes("10.0.0.1", GRACE + PENALTY, GRACE + PENALTY));
    }
}
