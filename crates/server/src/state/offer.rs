//! How the rebalancer offers a move to a session or a stream, and follows what becomes of the offer.

use std::fmt::Debug;

use tokio::time::Instant;
use zklb_balance::{Offer, Usage};
use zklb_protocols::{Activity, Readiness};

/// A session, a stream, or a key with all its sessions, as the rebalancer sees it.
pub(crate) trait Movable: Debug + Send + Sync {
    /// Whether the connection could be made `offer` now.
    fn allows(&self, offer: Offer) -> bool;

    /// Asks the connection to leave, and returns whether it could be asked.
    fn offer(&self, offer: Offer) -> bool;

    /// How many connections leave with it.
    fn size(&self) -> u32 {
        1
    }

    fn activity(&self) -> &Activity;

    fn progress(&self) -> Progress;

    /// Called when the connection's offer has had no answer in time.
    fn expire(&self) {}

    /// How the connection has been used, which decides the order in which streams are asked.
    fn usage(&self, now: Instant) -> Usage {
        let activity = self.activity();
        Usage {
            age: activity.age(now.into()),
            idle: activity.idle_time(now.into()),
            is_busy: activity.readiness() == Readiness::Busy,
            work: activity.work(now.into()).lasting,
        }
    }

    /// Called when a drain begins, ends or becomes more urgent, since that can change what an open offer means.
    fn reconsider(&self) {}

    /// Has the connection reset, because its program is down.
    fn close(&self) {}
}

/// What has become of the latest offer, or of the connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Progress {
    #[default]
    Unasked,
    Open,
    /// The client stays. If it is `bound`, its policy would bring it back to this server.
    Declined {
        bound: bool,
    },
    Moved,
    Closed,
}

impl Progress {
    pub(crate) fn has_ended(self) -> bool {
        matches!(self, Self::Moved | Self::Closed)
    }

    /// Whether the connection is here, and has not been asked to leave.
    pub(crate) fn is_staying(self) -> bool {
        matches!(self, Self::Unasked | Self::Declined { .. })
    }

    /// Whether `offer` may be made now. A connection has one offer at a time, and one that is bound to this server gets
    /// only an offer to go anywhere.
    pub(crate) fn allows(self, offer: Offer) -> bool {
        match self {
            Self::Unasked | Self::Declined { bound: false } => true,
            Self::Declined { bound: true } => offer == Offer::ANYWHERE,
            Self::Open | Self::Moved | Self::Closed => false,
        }
    }
}
