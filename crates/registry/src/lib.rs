//! Who serves a [`Service`], as ZooKeeper knows it.
//!
//! A server keeps its [`Record`] in place with a [`Registration`]. A client follows all the records
//! with a [`Directory`], and a tool reads them once from a [`Folder`]. Each goes through a
//! [`Registry`]. Records are in the form that Apache Curator's service discovery reads.
//!
//! ```no_run
//! use zklb_registry::{Directory, Registry, Service};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let registry = Registry::open(Service::new("127.0.0.1:2181", "work")?);
//! let directory = Directory::open(&registry);
//! directory.changes().changed().await?;
//! for entry in directory.snapshot().entries() {
//!     println!("{} has {} sessions", entry.record.address, entry.record.connections);
//! }
//! # Ok(()) }
//! ```

mod create;
mod directory;
mod error;
mod folder;
mod reader;
mod record;
mod registration;
mod registry;
mod service;
mod setbacks;
mod snapshot;

pub use directory::Directory;
pub use error::Error;
pub use folder::Folder;
pub use record::{Protocol, Record, RecordError, State};
pub use registration::Registration;
pub use registry::Registry;
pub use service::Service;
pub use snapshot::{Entry, Snapshot};
pub use zklb_zk::{Address, ConnectString, Host, NodePath, ParseError};
