//! Balances programs that know nothing of zklb, such as Redis, an MQTT broker or PostgreSQL.
//!
//! A [`Listener`] runs beside the clients, and relays each of their connections to the least loaded
//! server. Beside each server runs a [`Forwarder`], which stands in front of it, or an [`Observer`],
//! which only counts its connections. Both publish the server as down while it fails its [`Check`].
//!
//! ```no_run
//! use zklb_sidecar::client::{Client, Service};
//! use zklb_sidecar::server::{Networks, Server, stop_signal};
//! use zklb_sidecar::{Check, Forwarder, Listener};
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let service = Service::new("127.0.0.1:2181", "redis")?;
//!     let clients = "10.0.0.0/8,127.0.0.1".parse::<Networks>()?;
//!     let forwarder = Forwarder::builder("127.0.0.1:6379".parse()?)
//!         .check(Check::default().send("PING\r\n").expect("+PONG"))
//!         .bind(Server::builder().register(service.clone()).allow(clients), 18080)
//!         .await?;
//!     let listener = Listener::builder().bind(Client::builder(service), "127.0.0.1:7000".parse()?).await?;
//!     tokio::join!(forwarder.serve(stop_signal()?), listener.serve(stop_signal()?));
//!     Ok(())
//! }
//! ```

pub mod agent;
mod agent_check;
mod database_link;
mod error;
mod forwarder;
mod health;
mod listener;
mod observer;
mod proxy_header;
mod relay;
mod secret_file;
mod self_dial;

pub use error::Error;
pub use forwarder::{Forwarder, ForwarderBuilder};
pub use health::{Check, CheckUrl, DatabaseCheck, OnDown};
pub use listener::{DatabaseRole, DatabaseSettings, Listener, ListenerBuilder};
pub use observer::Observer;
pub use relay::settings::Relaying;
pub use {zklb_client as client, zklb_server as server};
