//! All that a server's record depends on, and the rule for whom the server admits. There is no I/O here.

use std::num::NonZeroU32;
use std::time::Duration;

use tokio::time::Instant;
use zklb_balance::Count;
use zklb_registry::{Address, Outage, Protocol, Record, Replication, Shed, WorkFigure};
use zklb_wire::{Ask, Reason};

use super::warm_up::WarmUp;

/// How long clients may take to see in the record that a server drains.
pub(crate) const DRAIN_NOTICE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub(crate) struct Status {
    protocol: Protocol,
    /// The connections that are load.
    pub(crate) count: Count,
    /// How many of the counted connections have just been asked to leave.
    pub(crate) leaving: u32,
    /// Connections that are out of the count though they still run requests here, because their clients have moved on.
    pub(crate) stragglers: u32,
    /// Streams whose server has ended its output. Nothing runs on them, and they wait only for their clients to close.
    pub(crate) half_closed: u32,
    /// What listeners are asked to move, if the server is not on the data path.
    pub(crate) shed: Option<Shed>,
    pub(crate) handover: HandoverCounts,
    /// The count when a hand-over began. Connections that pass to the successor are still the server's load, so its
    /// record says no less than this.
    pub(crate) count_at_handover: Option<u32>,
    pub(crate) cap: u32,
    /// Whether it lately had no descriptors for another connection, as when other roles of the process hold them.
    pub(super) lacks_descriptors: bool,
    /// The published traffic, in bytes a second.
    pub(crate) traffic: u64,
    /// The published work, while the server is balanced by that.
    pub(crate) work: Option<WorkFigure>,
    /// How many keys it owns, if it serves keys.
    pub(crate) keys: Option<u32>,
    pub(super) draining_since: Option<Instant>,
    /// Whether an operator has ordered the drain.
    pub(crate) is_ordered: bool,
    /// Set while the server is unready, and still admits for the sake of a balancer that has yet to notice.
    pub(crate) admits_until: Option<Instant>,
    /// What clients should dial, while there is such an address.
    pub(crate) address: Option<Address>,
    /// Set while an active/standby server does not lead.
    pub(crate) standby: bool,
    pub(crate) health: Health,
    /// The latest of the checks that drain orders have asked for, if it has passed.
    pub(crate) checked: Option<u64>,
    /// The role and the progress of an observed database.
    pub(crate) replication: Option<Replication>,
    pub(crate) warm_up: WarmUp,
}

/// The connections that other processes hold during a hand-over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct HandoverCounts {
    /// Those of predecessors that are load.
    pub(crate) predecessor: u32,
    /// Those of predecessors that are no load.
    pub(crate) predecessor_finishing: u32,
    pub(crate) successor: u32,
}

impl HandoverCounts {
    pub(super) fn load(self) -> u32 {
        self.predecessor.saturating_add(self.successor)
    }
}

/// The outcome of the health checks that a server's owner makes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    /// No check has had an outcome yet. The server admits nobody, and has no record.
    Unknown,
    /// The checks pass.
    Up,
    /// The checks fail. The server admits nobody, and its record says why.
    Down(Outage),
}

impl Health {
    /// Why the checks fail, if they do.
    pub fn outage(&self) -> Option<&Outage> {
        if let Self::Down(outage) = self { Some(outage) } else { None }
    }
}

impl Status {
    pub(super) fn new(protocol: Protocol, cap: u32, weight: NonZeroU32, standby: bool) -> Self {
        Self {
            protocol,
            // Starting from the clock keeps revisions growing across a restart.
            count: Count { weight, revision: Record::revision_now(), ..Count::default() },
            leaving: 0,
            stragglers: 0,
            half_closed: 0,
            shed: None,
            handover: HandoverCounts::default(),
            count_at_handover: None,
            cap,
            lacks_descriptors: false,
            traffic: 0,
            work: None,
            keys: None,
            draining_since: None,
            is_ordered: false,
            admits_until: None,
            address: None,
            standby,
            health: Health::Up,
            checked: None,
            replication: None,
            warm_up: WarmUp::default(),
        }
    }

    /// The connections that no longer count as load, though something still runs on them.
    pub(crate) fn finishing(&self) -> u32 {
        self.leaving.saturating_add(self.stragglers)
    }

    /// All connections on which anything runs, whether or not they are load.
    pub(crate) fn open(&self) -> u32 {
        self.count.connections.saturating_add(self.stragglers)
    }

    /// Divides a count of the `open` connections into the stragglers and the load.
    pub(super) fn split_open(&mut self, open: u32) {
        self.stragglers = self.stragglers.min(open);
        self.count.connections = open - self.stragglers;
        self.leaving = self.leaving.min(self.count.connections);
    }

    pub(crate) fn is_down(&self) -> bool {
        self.health != Health::Up
    }

    pub(crate) fn outage(&self) -> Option<&Outage> {
        self.health.outage()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining_since.is_some()
    }

    /// The connections that count toward the cap. A stream that is finishing still has its connection to the program.
    fn under_cap(&self) -> u32 {
        if self.protocol == Protocol::Framed { self.count.connections } else { self.open() }
    }

    /// The connections whose descriptors are this server's own.
    pub(super) fn held(&self) -> u32 {
        let elsewhere = self.handover.load().saturating_add(self.handover.predecessor_finishing);
        self.open().saturating_add(self.half_closed).saturating_sub(elsewhere)
    }

    /// The cap that others are told of. While descriptors are lacking, it leaves no room.
    pub(crate) fn published_cap(&self) -> u32 {
        if self.lacks_descriptors { self.cap.min(self.under_cap()) } else { self.cap }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.under_cap() >= self.published_cap()
    }

    /// Whether the server should get new connections at all.
    pub(crate) fn is_in_service(&self) -> bool {
        self.can_serve() && (!self.is_draining() || self.admits_until.is_some()) && !self.standby
    }

    /// A program that has only asked its clients to leave can serve those that a balancer still sends.
    fn can_serve(&self) -> bool {
        !self.is_down()
            || self.admits_until.is_some() && self.outage().is_some_and(|it| it.announced)
    }

    /// `room` is how many connections the process's descriptors allow this server.
    pub(super) fn decide(&self, ask: Ask, room: u32) -> Result<(), Reason> {
        // A client that sends no hello cannot be directed to another server, so it gets time to read the record.
        let has_given_notice = |since: Instant| {
            self.protocol != Protocol::Tcp
                || since.elapsed() >= DRAIN_NOTICE && self.admits_until.is_none()
        };
        // A listener asks for the count to learn whether this process still runs, whatever its program does.
        if !self.can_serve() && ask != Ask::COUNT {
            Err(Reason::Down)
        } else if self.draining_since.is_some_and(has_given_notice) {
            Err(Reason::Draining)
        } else {
            self.check_cap(room)?;
            if self.count.load() > ask.ceiling() { Err(Reason::AboveCeiling) } else { Ok(()) }
        }
    }

    pub(super) fn check_cap(&self, room: u32) -> Result<(), Reason> {
        if self.under_cap() >= self.cap || self.held() >= room { Err(Reason::Full) } else { Ok(()) }
    }

    /// Changes the count and advances its revision. A plain server's revision is the time, from which a client can tell
    /// which of its own connections the count includes.
    pub(super) fn revise(&mut self, change: impl FnOnce(&mut Count)) {
        change(&mut self.count);
        let time = if self.protocol == Protocol::Tcp { Record::revision_now() } else { 0 };
        self.count.revision = time.max(self.count.revision + 1);
    }

    /// Brings the slow start up to date with the time, the health and any drain. Returns whether the ramp has changed.
    pub(super) fn update_ramp(&mut self) -> bool {
        let now = Instant::now();
        if self.outage().is_some() {
            self.warm_up.begin_again();
        }
        self.warm_up.set_running(!self.is_down() && !self.is_draining(), now);
        let ramp = self.warm_up.ramp(now);
        let has_changed = std::mem::replace(&mut self.count.ramp, ramp) != ramp;
        self.count.revision += u64::from(has_changed);
        has_changed
    }
}
