//! The terms on which a session is asked to move.
//!
//! Take the imbalance to be the sum over all servers of connections² / capacity. A move lowers it
//! exactly when the load that it goes to, with half a session more, is under the load that it leaves,
//! with half a session less. No other move is made, so a level cluster is still.

use std::time::Duration;

use crate::count::Count;
use crate::rebalance::selection::Trim;

/// A margin that keeps rounding errors from making a mere swap look like an improvement.
const EPSILON: f64 = 1e-12;

/// The terms that the next server must meet, for a session that is asked to move.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offer {
    /// The load of every server in a level cluster. Nobody is filled past it.
    pub level: f64,
    /// The load of the offering server, with half a session less.
    pub load: f64,
}

impl Offer {
    /// The offer of a server that drains or is over its cap.
    pub const ANYWHERE: Self = Self { level: f64::INFINITY, load: f64::INFINITY };

    /// How long a server counts on an offer that has no answer. Then it asks another session instead.
    pub const STANDS_FOR: Duration = Duration::from_secs(10);

    /// The highest load at which a server of this capacity may take the session.
    pub(crate) fn ceiling_for(self, server: Count) -> f64 {
        self.level.min(self.load - server.step() / 2.0) * (1.0 - EPSILON) - EPSILON
    }
}

/// What became of a server's offers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Answers {
    /// How many sessions have left.
    pub moved: u32,
    /// How many clients have found no server that meets the terms.
    pub no_seat: u32,
    /// How many clients are bound to this server, or have not answered.
    pub unwilling: u32,
}

impl Answers {
    /// Whether there were offers, and none of them was taken.
    pub fn all_declined(self) -> bool {
        self.moved == 0 && self != Self::default()
    }
}

/// How many sessions a server intends to shed, and on what terms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    /// The count at which the server stops making offers.
    pub target: u32,
    /// Which connections are to leave, if they are to be chosen by their work. Fewer may then be enough.
    pub trim: Option<Trim>,
    pub(crate) terms: Terms,
}

/// Where the sessions of a plan may go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Terms {
    Anywhere,
    /// To a server that is under this level, and that the move does not make the more loaded of the two.
    Improving(f64),
    /// To any server that is under this level. The sessions are not alike, so their number tells no more than that.
    Under(f64),
}

impl Plan {
    /// A plan to shed sessions until `target` are left, to any server that has room.
    pub fn evict(target: u32) -> Self {
        Self { target, trim: None, terms: Terms::Anywhere }
    }

    /// The next offer, or `None` if the plan is met. `own` is the server's count, less the offers that it has made.
    pub fn offer(self, own: Count) -> Option<Offer> {
        (own.connections > self.target).then(|| match self.terms {
            Terms::Anywhere => Offer::ANYWHERE,
            Terms::Improving(level) => Offer { level, load: own.load() - own.step() / 2.0 },
            Terms::Under(level) => Offer { level, load: f64::INFINITY },
        })
    }
}
