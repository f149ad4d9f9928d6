//! The decisions of zklb's load balancing. Nothing here does I/O: time and randomness are passed in.
//!
//! This is for zklb's own crates. Only what those re-export is kept from release to release.
//!
//! - A [`Roster`] is what one client process believes about the servers.
//! - A [`Pick`] walks the roster for one session as the [`Policy`] says, a [`Round`] of dials at a time, until a
//!   server takes the session.
//! - A session's [`Affinity`] decides when it should move, and a [`Budget`] whether it may retry.
//! - A [`Rebalancer`] tells one server how many sessions to [`Offer`] a move.
//! - In a large fleet, a [`Sampler`] tells clients and servers whose records to read.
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

mod count;
mod faults;
mod placement;
mod rebalance;
mod sample;
mod servers;

pub use count::Count;
pub use faults::breaker::{BreakerMode, BreakerRules, BreakerState, Outcomes, Permit};
pub use faults::budget::{Budget, BudgetRules};
pub use faults::hang_up::{HangUpDetector, StreamEvent, StreamOutcome};
pub use faults::recovery::Ticket;
pub use placement::affinity::{Affinity, MoveDecision};
pub use placement::contact::Contact;
pub use placement::guess::GuessCheck;
pub use placement::pick::{Pick, Round};
pub use placement::policy::{CustomPolicy, Policy};
pub use placement::roster::memory::Recollection;
pub use placement::roster::{Listing, Roster, Rules};
pub use placement::timing::{HandshakeTimes, failover_jitter, ramp};
pub use placement::wave::WavePosition;
pub use rebalance::offer::{Answers, Offer, Plan};
pub use rebalance::parts::Holding;
pub use rebalance::review::Rebalancer;
pub use rebalance::selection::{Trim, Usage, in_shedding_order};
pub use rebalance::share::{Member, fair_shares};
pub use rebalance::steering::Steering;
pub use rebalance::work::Work;
pub use sample::{Sampler, write_gap};
pub use servers::candidate::Candidate;
pub use servers::clock_offset::ClockOffset;

#[cfg(test)]
mod tests;
