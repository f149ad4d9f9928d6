//! Who serves a [`Service`], as ZooKeeper knows it.
//!
//! This crate serves zklb's other crates. Only what those re-export is kept from release to release.
//!
//! A server keeps its [`Record`] in place with a [`Registration`]. A client follows all the records
//! with a [`Directory`], a server samples its [`Peers`], and a tool reads them once from a [`Folder`].
//! Each goes through a [`Registry`]. Records are in the form that Apache Curator's service discovery reads.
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

mod control;
mod discovery;
mod error;
mod keys;
mod logged_backoff;
mod neighbours;
mod protection;
mod records;
mod registry;
mod service;
pub mod settings;
mod text;

pub use control::drain::{Drain, DrainOrder, KeptOrder};
pub use control::live::Live;
pub use control::pause::{Pause, PauseOrder, PauseReport, Pauses};
pub use control::store::Store;
pub use discovery::directory::Directory;
pub use discovery::listeners::ListenerMembership;
pub use error::Error;
pub use keys::Keys;
pub use keys::name::{KeyName, KeyNameError};
pub use keys::owner::{Claim, Claimed, KeyOwner};
pub use records::folder::Folder;
pub use records::listener::{ListenerPorts, ListenerRecord, Listeners};
pub use records::loopback::{Locality, Loopback};
pub use records::movers::{Departures, MoverReport, Movers};
pub use records::outage::Outage;
pub use records::record::{Protocol, Record, RecordError, State};
pub use records::registration::Registration;
pub use records::replication::{Leadership, Replication};
pub use records::sample::Peers;
pub use records::shed::Shed;
pub use records::snapshot::{Entry, Snapshot};
pub use records::work::{MeasuredWork, Millionths, ShedWork, WorkFigure};
pub use registry::Registry;
pub use service::Service;
pub use settings::document::Document;
pub use settings::draft::Draft;
pub use settings::error::SettingsError;
pub use settings::{Key, Settings};
pub use zklb_net::{Address, Host, ParseError};
pub use zklb_protocols::WorkUnit;
pub use zklb_zk::{Config, ConnectString, Credentials, Grants, NodePath};
