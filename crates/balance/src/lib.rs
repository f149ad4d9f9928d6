//! Where a session should go. Nothing here does I/O: time and randomness are passed in.
//!
//! This is for zklb's own crates. Only what those re-export is kept from release to release.
//!
//! A [`Roster`] is what one client process believes about the servers. A [`Pick`] walks it for one
//! session as the [`Policy`] says, a [`Round`] of dials at a time, until a server takes the session.
//! The session's [`Affinity`] tells when it should move on, and a [`Budget`] when it may retry. A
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
//! let round = Pick::default().next_round(&mut roster, &mut fastrand::Rng::with_seed(1));
//! assert_eq!(round, Some(Round::Checked { server: "b", ceiling: 7.0 }));
//! ```

mod advice;
mod belief;
mod breaker;
mod budget;
mod candidate;
mod count;
mod offer;
mod pace;
mod pick;
mod policy;
mod rebalancer;
mod room;
mod roster;
mod round_trip;
mod share;
mod table;
mod trail;
mod window;

pub use advice::{Advice, Affinity};
pub use breaker::{BreakerMode, BreakerRules, BreakerState, Outcomes, Permit};
pub use budget::{Allowance, Budget};
pub use candidate::Candidate;
pub use count::Count;
pub use offer::{Answers, Offer, Plan};
pub use pace::{Patience, failover_jitter, ramp, retry_pause, turn_limit};
pub use pick::{Pick, Round};
pub use policy::{Custom, Policy};
pub use rebalancer::Rebalancer;
pub use roster::{Listing, Roster, Rules};
pub use share::Member;

#[cfg(test)]
mod tests;
