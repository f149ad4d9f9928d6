//! The true count, and the last word on who is admitted.

use std::mem;
use std::num::NonZeroU32;
use std::sync::Arc;

use tokio::sync::watch;
use zklb_balance::Count;
use zklb_registry::{Address, Record};
use zklb_wire::{Ask, Reason};

/// All that the server's record depends on.
#[derive(Clone, Debug)]
pub(crate) struct Standing {
    pub(crate) count: Count,
    pub(crate) cap: u32,
    pub(crate) draining: bool,
    /// What clients should dial, while there is such an address.
    pub(crate) address: Option<Address>,
    /// Set while an active/standby server does not lead.
    pub(crate) standby: bool,
    pub(crate) condition: Condition,
}

/// How the program that a server stands for does in its checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// It passes them.
    Up,
    /// It refuses, or gives a wrong answer. So it can still end its connections itself, and they may be well.
    Failing,
    /// They time out.
    Silent,
}

impl Standing {
    pub(crate) fn is_down(&self) -> bool {
        self.condition != Condition::Up
    }

    fn decide(&self, ask: Ask) -> Result<(), Reason> {
        // A listener that asks for the count and hears "down" cuts its streams.
        if self.condition == Condition::Silent || self.is_down() && ask != Ask::COUNT {
            Err(Reason::Down)
        } else if self.draining {
            Err(Reason::Draining)
        } else if self.count.connections >= self.cap {
            Err(Reason::Full)
        } else if self.count.load() > ask.ceiling() {
            Err(Reason::AboveCeiling)
        } else {
            Ok(())
        }
    }
}

/// Deciding and counting in are one step under one lock, so the cap is exact. Requests never
/// touch it.
#[derive(Debug)]
pub(crate) struct Tally(watch::Sender<Standing>);

impl Tally {
    pub(crate) fn new(cap: u32, weight: NonZeroU32, standby: bool) -> Arc<Self> {
        // Starting from the clock keeps revisions growing across a restart.
        let count = Count { weight, revision: Record::revision_now(), ..Count::default() };
        let standing = Standing {
            count,
            cap,
            draining: false,
            address: None,
            standby,
            condition: Condition::Up,
        };
        Arc::new(Self(watch::Sender::new(standing)))
    }

    pub(crate) fn admit(self: &Arc<Self>, ask: Ask) -> Result<(Counted, zklb_wire::Count), Reason> {
        let mut verdict = Err(Reason::Other);
        self.0.send_if_modified(|standing| {
            verdict = standing.decide(ask).map(|()| {
                standing.count.connections += 1;
                standing.count.revision += 1;
                on_wire(standing.count)
            });
            verdict.is_ok()
        });
        verdict.map(|count| (Counted(self.clone()), count))
    }

    pub(crate) fn count(&self) -> zklb_wire::Count {
        on_wire(self.0.borrow().count)
    }

    pub(crate) fn drain(&self, draining: bool) {
        self.0.send_if_modified(|standing| {
            mem::replace(&mut standing.draining, draining) != draining
        });
    }

    pub(crate) fn resize(&self, cap: u32, weight: NonZeroU32) {
        self.0.send_modify(|standing| {
            (standing.cap, standing.count.weight) = (cap, weight);
            standing.count.revision += 1;
        });
    }

    pub(crate) fn ramp(&self, percent: u8) {
        self.0.send_modify(|standing| {
            standing.count.ramp = percent;
            standing.count.revision += 1;
        });
    }

    pub(crate) fn advertise(&self, address: Option<Address>) {
        self.0.send_modify(|standing| standing.address = address);
    }

    pub(crate) fn stand_by(&self, standby: bool) {
        self.0.send_modify(|standing| standing.standby = standby);
    }

    pub(crate) fn find(&self, condition: Condition) {
        self.0.send_if_modified(|standing| {
            mem::replace(&mut standing.condition, condition) != condition
        });
    }

    /// Takes the count of a server that admits nobody itself.
    pub(crate) fn observe(&self, connections: u32, revision: u64) {
        self.0.send_modify(|Standing { count, .. }| {
            (count.connections, count.revision) = (connections, revision.max(count.revision + 1));
        });
    }

    pub(crate) fn standing(&self) -> Standing {
        self.0.borrow().clone()
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Standing> {
        self.0.subscribe()
    }
}

fn on_wire(Count { connections, weight, ramp, revision }: Count) -> zklb_wire::Count {
    zklb_wire::Count { connections, weight, ramp, revision }
}

/// One session or seat, counted until this is dropped.
#[derive(Debug)]
pub(crate) struct Counted(Arc<Tally>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.send_modify(|standing| {
            standing.count.connections -= 1;
            standing.count.revision += 1;
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ceiling_is_on_load_and_the_cap_is_on_sessions_and_seats() {
        let tally = Tally::new(4, NonZeroU32::new(2).unwrap(), false);
        let under_one = Ask::Session { ceiling: 1.0 };
        let _sessions = [(); 3].map(|()| tally.admit(under_one).unwrap());
        assert_eq!(tally.admit(under_one).unwrap_err(), Reason::AboveCeiling);

        assert_eq!(tally.admit(Ask::Seat { ceiling: 1.0 }).unwrap_err(), Reason::AboveCeiling);
        let seat = tally.admit(Ask::ANY_SEAT).unwrap();
        assert_eq!(tally.admit(Ask::ANY_LOAD).unwrap_err(), Reason::Full);
        drop(seat);
        assert_eq!(tally.admit(Ask::ANY_LOAD).unwrap().1.connections, 4);

        tally.drain(true);
        assert_eq!(tally.admit(Ask::ANY_SEAT).unwrap_err(), Reason::Draining);
    }
}
