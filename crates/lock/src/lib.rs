//! A fair [`Mutex`], [`RwLock`] and [`Semaphore`] on ZooKeeper, which share their paths with Apache
//! Curator or kazoo.
//!
//! ```no_run
//! # async fn rebuild_index(_token: u64) {}
//! #[tokio::main]
//! async fn main() -> Result<(), zklb_lock::Error> {
//!     let locks = zklb_lock::Locks::new("127.0.0.1:2181")?;
//!     let guard = locks.mutex("/locks/index")?.lock().await?;
//!     tokio::select! {
//!         () = rebuild_index(guard.token()) => guard.release().await,
//!         () = guard.lost() => Err(zklb_lock::Error::Lost),
//!     }
//! }
//! ```
//!
//! # What is guaranteed
//!
//! [`Guard::is_held`] never says yes once ZooKeeper can admit a successor, and a ZooKeeper leader
//! change or a short blip does not cost the lock. But a process can be paused between that check and
//! its work. Only the resource itself can stop such work, by refusing a [`Guard::token`] lower than
//! one it has seen; [`Guard::write`] does the like for data in ZooKeeper.
//!
//! Every acquiring future is safe to drop at any point, and leaves no node behind.

mod context;
mod error;
mod guard;
pub mod inspect;
mod layout;
mod locks;
mod queue;
mod recipes;
mod ticket;
mod wait;

pub use error::Error;
pub use guard::Guard;
pub use layout::name::Naming;
pub use layout::participant::{Claim, Participant};
pub use locks::Locks;
pub use recipes::latch::LeaderLatch;
pub use recipes::mutex::{Mutex, RwLock};
pub use recipes::semaphore::Semaphore;
pub use zklb_net::ParseError;
#[cfg(feature = "tls")]
pub use zklb_zk::{ClientTls, ClientTlsBuilder, TlsError};
pub use zklb_zk::{Config, ConnectString, Credentials, Grants};
