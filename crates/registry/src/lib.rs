//! Who serves a [`Service`], as ZooKeeper knows it.
//!
//! This is for zklb's own crates. Only what those re-export is kept from release to release.
//!
//! A server keeps its [`Record`] in place with a [`Registration`]. A client follows all the records
//! with a [`Directory`], and a tool reads them once from a [`Folder`]. Each goes through a
//! [`Registry`]. Records are in the form that Apache Curator's service discovery reads.
//!
//! Operators steer a service through the settings in its [`Store`], and one server through its
//! [`Drain`].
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

mod cache;
mod company;
mod directory;
mod document;
mod draft;
mod drain;
mod error;
mod folder;
mod live;
mod protection;
mod reader;
mod record;
mod registration;
mod registry;
mod service;
mod setbacks;
mod settings;
mod settings_error;
mod snapshot;
mod store;
mod text;
#[doc(hidden)]
pub mod value;

pub use company::Company;
pub use directory::Directory;
pub use document::Document;
pub use draft::Draft;
pub use drain::{Drain, DrainOrder};
pub use error::Error;
pub use folder::Folder;
pub use live::Live;
pub use record::{Protocol, Record, RecordError, State};
pub use registration::Registration;
pub use registry::Registry;
pub use service::Service;
pub use settings::{Key, Settings};
pub use settings_error::SettingsError;
pub use snapshot::{Entry, Snapshot};
pub use store::Store;
pub use zklb_zk::{
    Address, Config, ConnectString, Credentials, Grants, Host, NodePath, ParseError,
};
