//! An offer to move, as the session or the stream that it was made to holds it.

use std::fmt::Debug;

use tokio::time::Instant;
use zklb_balance::{Offer, Usage};

/// A session or a stream, as the rebalancer sees it.
pub(crate) trait Movable: Debug + Send + Sync {
    /// Asks it to leave, and returns whether it could be asked.
    fn offer(&self, offer: Offer) -> bool;

    fn progress(&self) -> Progress;

    /// Its offer has had no answer in time.
    fn lapse(&self) {}

    /// Streams are asked in an order that goes by this.
    fn usage(&self, _now: Instant) -> Usage {
        Usage::default()
    }

    /// A drain has begun, has ended or has become more urgent, which may change what an open offer means.
    fn reconsider(&self) {}
}

/// What has become of the latest offer, or of the connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Progress {
    #[default]
    Unasked,
    Open,
    /// A client that is `bound` has a policy that would bring it back.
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

    /// A connection has one offer at a time, and one that is bound to this server only an offer to go anywhere.
    pub(crate) fn allows(self, offer: Offer) -> bool {
        match self {
            Self::Unasked | Self::Declined { bound: false } => true,
            Self::Declined { bound: true } => offer == Offer::ANYWHERE,
            Self::Open | Self::Moved | Self::Closed => false,
        }
    }
}
