//! The server's true count of connections, and the final decision on whom it admits.

use std::mem;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use zklb_balance::Count;
use zklb_registry::{Address, Protocol, Record, Shed};
use zklb_wire::{Ask, Reason};

/// How long clients may take to see in the record that a server drains.
pub(crate) const DRAIN_NOTICE: Duration = Duration::from_millis(500);

/// All that the server's record depends on.
#[derive(Clone, Debug)]
pub(crate) struct Status {
    pub(crate) count: Count,
    /// How many of the counted connections have just been asked to leave.
    pub(crate) leaving: u32,
    /// Connections that are out of the count though they still run requests here, because their clients have moved on.
    stragglers: u32,
    /// What listeners are asked to move, if the server is not on the data path.
    pub(crate) shed: Option<Shed>,
    pub(crate) handover: HandoverCounts,
    pub(crate) cap: u32,
    /// The published traffic, in bytes a second.
    pub(crate) traffic: u64,
    draining_since: Option<Instant>,
    /// Whether an operator has ordered the drain.
    pub(crate) is_ordered: bool,
    /// What clients should dial, while there is such an address.
    pub(crate) address: Option<Address>,
    /// Set while an active/standby server does not lead.
    pub(crate) standby: bool,
    health: Health,
    /// Set if clients send no hello, so that a refusal cannot direct them to another server.
    is_plain: bool,
}

/// The counted connections that other processes hold during a hand-over.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HandoverCounts {
    pub(crate) predecessor: u32,
    pub(crate) successor: u32,
}

impl HandoverCounts {
    fn total(self) -> u32 {
        self.predecessor.saturating_add(self.successor)
    }
}

/// The outcome of the health checks that a server's owner makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// The checks pass.
    Up,
    /// New connections are refused or get a wrong answer. Those that are open may still work.
    Failing,
    /// Connections are accepted but get no answer. Listeners that learn of this close their streams to the server.
    Unresponsive,
}

impl Status {
    /// The connections that no longer count as load, though something still runs on them.
    pub(crate) fn finishing(&self) -> u32 {
        self.leaving.saturating_add(self.stragglers)
    }

    /// All connections on which anything runs, whether or not they are load.
    pub(crate) fn open(&self) -> u32 {
        self.count.connections.saturating_add(self.stragglers)
    }

    /// Divides a count of the `open` connections into the stragglers and the load.
    fn split_open(&mut self, open: u32) {
        self.stragglers = self.stragglers.min(open);
        self.count.connections = open - self.stragglers;
        self.leaving = self.leaving.min(self.count.connections);
    }

    pub(crate) fn is_down(&self) -> bool {
        self.health != Health::Up
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining_since.is_some()
    }

    /// Whether the server should get new connections at all.
    pub(crate) fn is_in_service(&self) -> bool {
        !self.is_down() && !self.is_draining() && !self.standby
    }

    fn decide(&self, ask: Ask) -> Result<(), Reason> {
        // A listener that asks only for the count, and is told "down", closes its streams to this server. So it is told
        // that only if those streams are stuck too.
        if self.health == Health::Unresponsive || self.is_down() && ask != Ask::COUNT {
            Err(Reason::Down)
        } else if self
            .draining_since
            .is_some_and(|at| !self.is_plain || at.elapsed() >= DRAIN_NOTICE)
        {
            Err(Reason::Draining)
        } else if self.count.connections >= self.cap {
            Err(Reason::Full)
        } else if self.count.load() > ask.ceiling() {
            Err(Reason::AboveCeiling)
        } else {
            Ok(())
        }
    }

    /// Changes the count and advances its revision. A plain server's revision is the time, from which a client can tell
    /// which of its own connections the count includes.
    fn revise(&mut self, change: impl FnOnce(&mut Count)) {
        change(&mut self.count);
        let time = if self.is_plain { Record::revision_now() } else { 0 };
        self.count.revision = time.max(self.count.revision + 1);
    }
}

/// Deciding and counting in are one step under one lock, so the cap is exact. Requests never
/// touch it.
#[derive(Debug)]
pub(crate) struct ConnectionCounter(watch::Sender<Status>);

impl ConnectionCounter {
    pub(crate) fn new(
        protocol: Protocol,
        cap: u32,
        weight: NonZeroU32,
        standby: bool,
    ) -> Arc<Self> {
        Arc::new(Self(watch::Sender::new(Status {
            // Starting from the clock keeps revisions growing across a restart.
            count: Count { weight, revision: Record::revision_now(), ..Count::default() },
            leaving: 0,
            stragglers: 0,
            shed: None,
            handover: HandoverCounts::default(),
            cap,
            traffic: 0,
            draining_since: None,
            is_ordered: false,
            address: None,
            standby,
            health: Health::Up,
            is_plain: protocol == Protocol::Tcp,
        })))
    }

    pub(crate) fn admit(self: &Arc<Self>, ask: Ask) -> Result<(Counted, Count), Reason> {
        let mut verdict = Err(Reason::Other);
        self.0.send_if_modified(|status| {
            verdict = status.decide(ask).map(|()| {
                status.revise(|count| count.connections += 1);
                status.count
            });
            verdict.is_ok()
        });
        verdict.map(|count| (Counted(self.clone()), count))
    }

    /// Counts a connection that a predecessor has admitted, whatever the cap is now.
    pub(crate) fn adopt(self: &Arc<Self>) -> Counted {
        self.0.send_modify(|status| status.revise(|count| count.connections += 1));
        Counted(self.clone())
    }

    /// Changes how many connections the predecessor or the successor holds. They count like any other.
    pub(crate) fn update_handover_counts(&self, change: impl FnOnce(&mut HandoverCounts)) {
        self.0.send_if_modified(|status| {
            let before = status.handover.total();
            change(&mut status.handover);
            let after = status.handover.total();
            if after != before {
                status.revise(|count| {
                    count.connections =
                        count.connections.saturating_sub(before).saturating_add(after);
                });
            }
            after != before
        });
    }

    pub(crate) fn mark_leaving(self: &Arc<Self>) -> Leaving {
        self.0.send_modify(|status| status.leaving += 1);
        Leaving(self.clone())
    }

    /// Call this before the session is counted out, so that no status shows the server as idle in between.
    pub(crate) fn mark_straggler(self: &Arc<Self>) -> Straggler {
        self.0.send_modify(|status| status.stragglers += 1);
        Straggler(self.clone())
    }

    pub(crate) fn count(&self) -> Count {
        self.0.borrow().count
    }

    pub(super) fn set_draining(&self, draining: bool, is_ordered: bool) {
        self.0.send_if_modified(|status| {
            let changes = status.is_draining() != draining;
            if changes {
                status.draining_since = draining.then(Instant::now);
            }
            mem::replace(&mut status.is_ordered, is_ordered) != is_ordered || changes
        });
    }

    pub(super) fn resize(&self, cap: u32, weight: NonZeroU32) {
        self.0.send_modify(|status| {
            status.cap = cap;
            status.count.weight = weight;
            status.count.revision += 1;
        });
    }

    pub(crate) fn set_ramp(&self, percent: u8) {
        self.0.send_modify(|status| {
            status.count.ramp = percent;
            status.count.revision += 1;
        });
    }

    pub(super) fn set_traffic(&self, traffic: u64) {
        self.0.send_if_modified(|status| mem::replace(&mut status.traffic, traffic) != traffic);
    }

    pub(crate) fn set_address(&self, address: Option<Address>) {
        self.0.send_modify(|status| status.address = address);
    }

    pub(crate) fn set_standby(&self, standby: bool) {
        self.0.send_modify(|status| status.standby = standby);
    }

    pub(crate) fn set_health(&self, health: Health) {
        self.0.send_if_modified(|status| mem::replace(&mut status.health, health) != health);
    }

    /// Sets the count of a server that admits nobody itself, and is told its count.
    pub(crate) fn set_connections(&self, open: u32, revision: u64) {
        self.0.send_modify(|status| {
            // Until the listeners report again, a connection that closes is most likely one that was leaving.
            status.leaving = status.leaving.saturating_sub(status.open().saturating_sub(open));
            status.split_open(open);
            status.count.revision = revision.max(status.count.revision + 1);
        });
    }

    /// Takes what listeners report of such a server's connections: how many are about to close, and how many stay open
    /// after their goodbye.
    pub(crate) fn set_departures(&self, leaving: u32, stragglers: u32) {
        self.0.send_if_modified(|status| {
            let before = (status.leaving, status.stragglers);
            let open = status.open();
            status.leaving = leaving;
            status.stragglers = stragglers;
            status.split_open(open);
            if status.stragglers != before.1 {
                status.revise(|_| {});
            }
            (status.leaving, status.stragglers) != before
        });
    }

    /// Publishes or withdraws a request to listeners. Those that it asks to leave count as leaving at once.
    pub(crate) fn set_shed(&self, shed: Option<Shed>) {
        self.0.send_if_modified(|status| {
            let asked = shed.and_then(|shed| shed.count).unwrap_or(0);
            status.leaving = status.leaving.saturating_add(asked).min(status.count.connections);
            mem::replace(&mut status.shed, shed) != shed
        });
    }

    pub(crate) fn status(&self) -> Status {
        self.0.borrow().clone()
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Status> {
        self.0.subscribe()
    }
}

/// One session, seat or stream, counted until this is dropped.
#[derive(Debug)]
pub(crate) struct Counted(Arc<ConnectionCounter>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.send_modify(|status| status.revise(|count| count.connections -= 1));
    }
}

/// One stream that counts as leaving until this is dropped.
#[derive(Debug)]
pub(crate) struct Leaving(Arc<ConnectionCounter>);

impl Drop for Leaving {
    fn drop(&mut self) {
        self.0.0.send_modify(|status| status.leaving -= 1);
    }
}

/// One session that has left with requests still running. It counts as finishing until this is dropped.
#[derive(Debug)]
pub(crate) struct Straggler(Arc<ConnectionCounter>);

impl Drop for Straggler {
    fn drop(&mut self) {
        self.0.0.send_modify(|status| status.stragglers -= 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ceiling_is_on_load_and_the_cap_is_on_sessions_and_seats() {
        let counter =
            ConnectionCounter::new(Protocol::Framed, 4, NonZeroU32::new(2).unwrap(), false);
        let under_one = Ask::Session { ceiling: 1.0 };
        let _sessions = [(); 3].map(|()| counter.admit(under_one).unwrap());
        assert_eq!(counter.admit(under_one).unwrap_err(), Reason::AboveCeiling);

        assert_eq!(counter.admit(Ask::Seat { ceiling: 1.0 }).unwrap_err(), Reason::AboveCeiling);
        let seat = counter.admit(Ask::ANY_SEAT).unwrap();
        assert_eq!(counter.admit(Ask::ANY_LOAD).unwrap_err(), Reason::Full);
        drop(seat);
        assert_eq!(counter.admit(Ask::ANY_LOAD).unwrap().1.connections, 4);

        counter.set_draining(true, false);
        assert_eq!(counter.admit(Ask::ANY_SEAT).unwrap_err(), Reason::Draining);
    }
}
