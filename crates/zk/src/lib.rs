//! One supervised ZooKeeper session.
//!
//! This is for zklb's own crates. Only what those re-export is kept from release to release.
//!
//! A [`zookeeper_client::Client`] is used for one connection only. A [`ZooKeeper`] resumes or replaces its
//! session on a new one, for as long as it lives, so its users only ever ask for the current client.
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

mod children;
mod config;
mod lease;
mod retry;
mod session;

pub use children::{children, read_children, watch_children};
pub use config::connect_string::ConnectString;
pub use config::credentials::Credentials;
pub use config::grants::Grants;
pub use config::path::NodePath;
pub use config::{Config, DEFAULT_SESSION_TIMEOUT, SESSION_TIMEOUTS};
pub use lease::{Lease, barrier};
pub use retry::is_transient;
pub use session::{Ephemeral, ZooKeeper};
#[cfg(feature = "tls")]
pub use zklb_net::tls::{ClientTls, ClientTlsBuilder, TlsError};
pub use zookeeper_client;
