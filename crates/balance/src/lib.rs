//! Where a session should go. Nothing here does I/O: time and randomness are passed in.
//!
//! A [`Roster`] is what one client process believes about the servers. A [`Pick`] walks it for one
//! session, a [`Round`] of dials at a time, until a server takes the session.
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
mod pace;
mod pick;
mod roster;

pub use count::Count;
pub use pace::{Patience, failover_jitter, turn_limit};
pub use pick::{Pick, Round};
pub use roster::{Listing, Roster};

#[cfg(test)]
mod tests;
