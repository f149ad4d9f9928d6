//! One supervised ZooKeeper session.
//!
//! This crate serves zklb's other crates. Only what those re-export is kept from release to release.
//!
//! A [`Client`] serves one connection. A [`ZooKeeper`] outlasts connections: when one breaks, it tries each node in
//! turn, with pauses of up to 2 s between rounds, and resumes the session or replaces an expired one. Whatever was
//! reading or watching then starts over, because the next node may grant another timeout or hold older data.
//!
//! Several users can [share](ZooKeeper::share) one session, and a [`Lease`] proves that a session has not expired.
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
mod client;
mod config;
mod lease;
mod session;

pub use children::{children, read_children, watch_children};
pub use client::acl::{Acl, Permission};
#[cfg(zklb_sim)]
pub use client::backend::set_backend;
pub use client::credentials::Credentials;
pub use client::error::{Error, MultiError};
pub use client::types::{CreateMode, Data, Event, Operation, Session, Stat, Watch};
pub use client::{Client, ConnectOptions, Connection, Reply};
pub use config::connect_string::ConnectString;
pub use config::grants::Grants;
pub use config::path::NodePath;
pub use config::{Config, DEFAULT_SESSION_TIMEOUT, SESSION_TIMEOUTS};
pub use lease::{Lease, barrier};
pub use session::{Ephemeral, ZooKeeper};
#[cfg(feature = "tls")]
pub use zklb_net::tls::{ClientTls, ClientTlsBuilder, TlsError};
