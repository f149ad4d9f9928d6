//! One supervised ZooKeeper session.
//!
//! This is for zklb's own crates. Only what those re-export is kept from release to release.
//!
//! A [`zookeeper_client::Client`] that has expired never reconnects. A [`ZooKeeper`] replaces it,
//! for as long as it lives, so its users only ever ask for the current one.
//!
//! ```no_run
//! use zklb_zk::{Config, ZooKeeper};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let zk = ZooKeeper::open(Config::new("zk1:2181, zk2:2181/prod".parse()?));
//! let services = zk.resolve(&"/services".parse()?);
//! println!("{:?}", zk.connected().await.list_children(services.as_str()).await?);
//! zk.close().await;
//! # Ok(()) }
//! ```

mod access;
mod address;
mod certificates;
mod children;
mod config;
mod connect_string;
mod connector;
mod credentials;
mod diagnosis;
mod grants;
mod lease;
mod ledger;
mod parse_error;
mod path;
mod retry;
mod session;
mod supervisor;

pub use address::{Address, Host};
pub use children::{children, watch_children};
pub use config::Config;
pub use connect_string::ConnectString;
pub use credentials::Credentials;
pub use grants::Grants;
pub use lease::{Lease, barrier};
pub use parse_error::ParseError;
pub use path::NodePath;
pub use retry::{is_transient, pauses};
pub use session::ZooKeeper;
pub use zklb_tls::{ClientTls, ClientTlsBuilder, TlsError};
pub use zookeeper_client;
