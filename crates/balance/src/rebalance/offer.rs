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

    /// The highest load at which `server` may take so many `sessions` together from one whose count is `own`.
    pub fn ceiling_for_group(self, sessions: u32, own: Count, server: Count) -> f64 {
        let others = f64::from(sessions.saturating_sub(1));
        let load = self.load - others * f64::midpoint(own.step(), server.step());
        Self { load, ..self }.ceiling_for(server)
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

    /// Whether a server whose count is `own` comes nearer to the target if so many `sessions` leave together.
    pub fn is_served_by(self, sessions: u32, own: Count) -> bool {
        self.target == 0 || sessions / 2 < own.connections.saturating_sub(self.target)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_moves_only_where_it_leaves_the_two_servers_nearer_to_each_other() {
        let count = |connections| Count { connections, ..Count::default() };
        let plan = Plan { target: 20, trim: None, terms: Terms::Improving(20.0) };
        let offer = plan.offer(count(25)).unwrap();
        let fits = |sessions, there| {
            f64::from(there) <= offer.ceiling_for_group(sessions, count(25), count(there))
        };
        assert!(fits(9, 15) && !fits(10, 15) && fits(1, 19) && !fits(1, 20));
        assert!(plan.is_served_by(9, count(25)) && !plan.is_served_by(10, count(25)));
    }
}
