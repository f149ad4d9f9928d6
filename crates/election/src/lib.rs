//! Leader election on ZooKeeper, which shares its path with Curator's `LeaderLatch` or kazoo's
//! `Election`.
//!
//! ```no_run
//! use zklb_election::{Election, Locks};
//!
//! # async fn schedule_jobs(_term: u64) {}
//! #[tokio::main]
//! async fn main() -> Result<(), zklb_election::Error> {
//!     let election = Election::new(&Locks::new("127.0.0.1:2181")?, "/elections/scheduler")?;
//!     loop {
//!         let leadership = election.campaign("10.0.0.5:8080").await?;
//!         tokio::select! {
//!             () = schedule_jobs(leadership.term()) => return leadership.resign().await,
//!             () = leadership.lost() => continue,
//!         }
//!     }
//! }
//! ```
//!
//! Leadership is a lock, and has the guarantees of `zklb-lock`: [`Leadership::is_leader`] never says
//! yes once a successor can start, and only the [`Leadership::term`] can stop the work of a leader
//! that was paused. An [`Observer`] follows the leader without campaigning, and may lag behind.

mod election;
mod observer;

pub use election::{Election, Leadership};
pub use observer::{Candidate, Leaders, Observer};
#[cfg(feature = "tls")]
pub use zklb_lock::{ClientTls, ClientTlsBuilder, TlsError};
pub use zklb_lock::{
    Config, ConnectString, Credentials, Error, Grants, Guard, Locks, Naming, ParseError,
    Participant,
};
