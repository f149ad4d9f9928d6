//! The server's true count of connections, under the lock that makes its cap exact.

use std::mem;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use zklb_balance::Count;
use zklb_registry::{Address, Replication, Shed};
use zklb_wire::{Ask, Reason};

use super::status::{HandoverCounts, Health, Status};
use super::warm_up::WarmUp;
use super::work::Figure;

/// Deciding and counting in are one step under one lock, so the cap is exact. Requests never
/// touch it.
#[derive(Debug)]
pub(crate) struct ConnectionCounter(watch::Sender<Status>);

impl ConnectionCounter {
    pub(super) fn new(status: Status) -> Arc<Self> {
        Arc::new(Self(watch::Sender::new(status)))
    }

    /// `room` is how many connections the process's descriptors allow this server.
    pub(super) fn admit(self: &Arc<Self>, ask: Ask, room: u32) -> Result<(Counted, Count), Reason> {
        self.admit_if(|status| status.decide(ask, room))
    }

    pub(super) fn admit_if(
        self: &Arc<Self>,
        decide: impl FnOnce(&Status) -> Result<(), Reason>,
    ) -> Result<(Counted, Count), Reason> {
        let mut verdict = Err(Reason::Other);
        self.0.send_if_modified(|status| {
            verdict = decide(status).map(|()| {
                Standing::Load.adjust(status, 1);
                status.count
            });
            verdict.is_ok()
        });
        verdict.map(|count| (Counted { counter: self.clone(), standing: Standing::Load }, count))
    }

    /// Counts a connection whatever the cap is, such as one that has followed its key here.
    pub(crate) fn count_as(self: &Arc<Self>, standing: Standing) -> Counted {
        self.0.send_modify(|status| standing.adjust(status, 1));
        Counted { counter: self.clone(), standing }
    }

    /// Counts a stream that a predecessor has passed on. If it was counted among the predecessor's, the count stays as
    /// it is.
    pub(crate) fn adopt(self: &Arc<Self>) -> Counted {
        self.0.send_if_modified(|status| {
            let is_new = status.handover.predecessor == 0;
            match is_new {
                true => Standing::Load.adjust(status, 1),
                false => status.handover.predecessor -= 1,
            }
            is_new
        });
        Counted { counter: self.clone(), standing: Standing::Load }
    }

    /// Changes how many connections the predecessors or the successor hold. They count like any other.
    pub(crate) fn update_handover_counts(&self, change: impl FnOnce(&mut HandoverCounts)) {
        self.0.send_if_modified(|status| {
            let before = status.handover;
            change(&mut status.handover);
            let after = status.handover;
            let replaced = |all: u32, old, new| all.saturating_sub(old).saturating_add(new);
            if after != before {
                status.stragglers = replaced(
                    status.stragglers,
                    before.predecessor_finishing,
                    after.predecessor_finishing,
                );
                status.revise(|it| {
                    it.connections = replaced(it.connections, before.load(), after.load())
                });
            }
            after != before
        });
    }

    pub(super) fn set_handing_over(&self, is_handing_over: bool) {
        self.0.send_if_modified(|status| {
            let before = status.count_at_handover;
            status.count_at_handover =
                is_handing_over.then(|| before.unwrap_or(status.count.connections));
            status.count_at_handover != before
        });
    }

    pub(crate) fn mark_leaving(self: &Arc<Self>) -> Leaving {
        self.0.send_modify(|status| status.leaving += 1);
        Leaving(self.clone())
    }

    pub(crate) fn count(&self) -> Count {
        self.0.borrow().count
    }

    pub(super) fn set_draining(&self, draining: bool, is_ordered: bool) {
        self.0.send_if_modified(|status| {
            let changes = status.is_draining() != draining;
            if changes {
                status.draining_since = draining.then(Instant::now);
                status.update_ramp();
            }
            mem::replace(&mut status.is_ordered, is_ordered) != is_ordered || changes
        });
    }

    pub(crate) fn set_admits_until(&self, until: Option<Instant>) {
        self.0.send_if_modified(|status| mem::replace(&mut status.admits_until, until) != until);
    }

    /// Takes in how many connections the process's descriptors allow this server now.
    pub(crate) fn review_room(&self, room: u32) {
        self.0.send_if_modified(|status| {
            let lacks = status.held() >= room;
            mem::replace(&mut status.lacks_descriptors, lacks) != lacks
        });
    }

    pub(super) fn resize(&self, cap: u32, weight: NonZeroU32) {
        self.0.send_modify(|status| {
            status.cap = cap;
            status.count.weight = weight;
            status.count.revision += 1;
        });
    }

    /// Begins a slow start of this `length`, of which `age` has passed already.
    pub(crate) fn begin_slow_start(&self, length: Duration, age: Duration) {
        self.0.send_modify(|status| {
            status.warm_up = WarmUp::new(length, age);
            status.update_ramp();
        });
    }

    pub(crate) fn update_ramp(&self) {
        self.0.send_if_modified(Status::update_ramp);
    }

    pub(super) fn set_traffic(&self, traffic: u64) {
        self.0.send_if_modified(|status| mem::replace(&mut status.traffic, traffic) != traffic);
    }

    pub(crate) fn set_work(&self, figure: Option<Figure>) {
        self.0.send_if_modified(|status| {
            let work = figure.map(|it| it.revise(status.work));
            mem::replace(&mut status.work, work) != work
        });
    }

    /// Publishes by how many connections the server's work exceeds its count. A change of under one is not worth a write.
    pub(crate) fn set_surplus(&self, surplus: f64) {
        self.0.send_if_modified(|status| {
            let changed =
                status.work.as_mut().filter(|it| (f64::from(it.surplus) - surplus).abs() >= 0.75);
            changed.map(|work| work.surplus = surplus.round() as i32).is_some()
        });
    }

    /// Changes the number of keys that the server owns. The first call also publishes that it serves keys.
    pub(crate) fn count_keys(&self, change: i32) {
        self.0.send_modify(|status| {
            status.keys = Some(status.keys.unwrap_or(0).saturating_add_signed(change));
        });
    }

    pub(crate) fn set_address(&self, address: Option<Address>) {
        self.0.send_modify(|status| status.address = address);
    }

    pub(crate) fn set_standby(&self, standby: bool) {
        self.0.send_modify(|status| status.standby = standby);
    }

    pub(super) fn set_health(&self, health: Health) {
        self.0.send_if_modified(|status| {
            let changes = status.health != health;
            status.health = health;
            status.update_ramp() || changes
        });
    }

    /// Publishes that the check which a rollout has asked for has passed. The program has been restarted, perhaps too
    /// quickly for any check to fail, so its slow start begins again.
    pub(crate) fn set_checked(&self, number: Option<u64>) {
        self.0.send_if_modified(|status| {
            let changes = mem::replace(&mut status.checked, number) != number;
            if changes && number.is_some() {
                status.warm_up.begin_again();
                status.update_ramp();
            }
            changes
        });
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

    pub(crate) fn set_replication(&self, replication: Option<Replication>) {
        self.0.send_if_modified(|status| {
            mem::replace(&mut status.replication, replication) != status.replication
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

    /// Waits for a status that meets `condition`.
    pub(crate) async fn until(&self, condition: impl FnMut(&Status) -> bool) {
        let _ = self.subscribe().wait_for(condition).await;
    }

    /// Waits until no drain delay is under way.
    pub(crate) async fn drain_delay_passed(&self) {
        self.until(|status| status.admits_until.is_none()).await;
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Status> {
        self.0.subscribe()
    }
}

/// What a connection counts as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Load,
    /// Its client has moved on, or has been told to, and something still runs on it.
    Straggler,
    /// It is a stream whose server has ended its output.
    HalfClosed,
}

impl Standing {
    fn adjust(self, status: &mut Status, change: i32) {
        let add = |count: &mut u32| *count = count.saturating_add_signed(change);
        match self {
            Self::Load => status.revise(|count| add(&mut count.connections)),
            Self::Straggler => add(&mut status.stragglers),
            Self::HalfClosed => add(&mut status.half_closed),
        }
    }
}

/// One session, seat or stream, counted until this is dropped.
#[derive(Debug)]
pub(crate) struct Counted {
    counter: Arc<ConnectionCounter>,
    standing: Standing,
}

impl Counted {
    pub(crate) fn standing(&self) -> Standing {
        self.standing
    }

    /// Changes the standing in one step, so that no status lacks the connection or has it twice.
    pub(crate) fn set_standing(&mut self, standing: Standing) {
        let before = mem::replace(&mut self.standing, standing);
        if before != standing {
            self.counter.0.send_modify(|status| {
                before.adjust(status, -1);
                standing.adjust(status, 1);
            });
        }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.counter.0.send_if_modified(|status| {
            self.standing.adjust(status, -1);
            // A half-closed stream is in no record, so only a stop waits for its end.
            self.standing != Standing::HalfClosed || status.is_draining()
        });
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

#[cfg(test)]
mod tests {
    use zklb_registry::Protocol;

    use super::*;

    #[test]
    fn a_server_that_lacks_descriptors_publishes_no_room_and_admits_as_soon_as_it_has_some() {
        let counter = ConnectionCounter::new(Status::new(Protocol::Tcp, 9, NonZeroU32::MIN, false));
        let _first = counter.admit(Ask::ANY_LOAD, 1).unwrap();
        assert_eq!(counter.admit(Ask::ANY_LOAD, 1).unwrap_err(), Reason::Full);
        counter.review_room(1);
        assert_eq!((counter.status().published_cap(), counter.status().is_full()), (1, true));
        let _second = counter.admit(Ask::ANY_LOAD, 5).unwrap();
        counter.review_room(5);
        assert_eq!((counter.status().published_cap(), counter.status().is_full()), (9, false));
    }

    #[test]
    fn the_ceiling_is_on_load_and_the_cap_is_on_sessions_and_seats() {
        let counter = ConnectionCounter::new(Status::new(
            Protocol::Framed,
            4,
            NonZeroU32::new(2).unwrap(),
            false,
        ));
        let under_one = Ask::Session { ceiling: 1.0 };
        let _sessions = [(); 3].map(|()| counter.admit(under_one, u32::MAX).unwrap());
        assert_eq!(counter.admit(under_one, u32::MAX).unwrap_err(), Reason::AboveCeiling);

        assert_eq!(
            counter.admit(Ask::Seat { ceiling: 1.0 }, u32::MAX).unwrap_err(),
            Reason::AboveCeiling
        );
        let seat = counter.admit(Ask::ANY_SEAT, u32::MAX).unwrap();
        assert_eq!(counter.admit(Ask::ANY_LOAD, u32::MAX).unwrap_err(), Reason::Full);
        drop(seat);
        assert_eq!(counter.admit(Ask::ANY_LOAD, u32::MAX).unwrap().1.connections, 4);

        counter.set_draining(true, false);
        assert_eq!(counter.admit(Ask::ANY_SEAT, u32::MAX).unwrap_err(), Reason::Draining);
    }
}
