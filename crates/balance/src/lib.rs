//! Where a session should go. Nothing here does I/O: time and randomness are passed in.
//!
//! A [`Roster`] is what one client process believes about the servers. A [`Pick`] walks it for one
//! session, a [`Round`] of dials at a time, until a server takes the session. A
//! [`Rebalancer`] tells one server how many sessions to [`Offer`] a move.
//!
//! ```
//! use std::time::Instant;
//! use zklb_balance::{Count, Listing, Pick, Roster, Round};
//!
//! let listing = |server, connections| Listing {
//!     count: Some(Count { connections, ..Count::default() }),
//!     ..Listing::new(server)
//! };
//! let mut roster = Roster::default();
//! roster.list([listing("a", 7), listing("b", 2), listing("c", 9)], Instant::now());
//!
//! let round = Pick::default().next_round(&roster, &mut fastrand::Rng::with_seed(1));
//! assert_eq!(round, Some(Round::Checked { server: "b", ceiling: 7.0 }));
//! ```

mod belief;
mod count;
mod offer;
mod pace;
mod pick;
mod rebalancer;
mod roster;
mod share;

pub use count::Count;
pub use offer::{Answers, Offer, Plan};
pub use pace::{Patience, failover_jitter, ramp, turn_limit};
pub use pick::{Pick, Round};
pub use rebalancer::Rebalancer;
pub use roster::{Listing, Roster};
pub use share::Member;

#[cfg(test)]
mod tests;
