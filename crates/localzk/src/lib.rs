//! A real Apache ZooKeeper on loopback, for demos and tests.
//!
//! This crate serves zklb's other crates. Only what those re-export is kept from release to release.
//!
//! It needs Java, and ZooKeeper from `ZOOKEEPER_HOME`, Debian's package or Homebrew. Dropping the
//! [`Ensemble`] ends its processes and removes its data.
//!
//! ```no_run
//! # async fn example() -> Result<(), zklb_localzk::Error> {
//! let ensemble = zklb_localzk::Ensemble::start(3).await?;
//! println!("--zk {}", ensemble.connect_string());
//! # Ok(()) }
//! ```

mod ensemble;
mod error;
mod install;
mod node;
mod ports;

pub use ensemble::Ensemble;
pub use error::Error;
pub use node::{Mode, Node};
pub use ports::free_port;
