//! Opens long-lived sessions on the least loaded server of a service, and keeps them open when
//! servers fail.
//!
//! ```no_run
//! use zklb_client::{Client, Request, Service};
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let client = Client::new(Service::new("127.0.0.1:2181", "work")?);
//!     let session = client.connect().await?;
//!
//!     // Runs at most once. If its server dies first, the error says whether it may have run.
//!     println!("{:?}", session.call("add 5").await?);
//!     // Is sent again to the next server.
//!     println!("{:?}", session.call(Request::idempotent("get")).await?);
//!     Ok(())
//! }
//! ```
//!
//! A process needs one [`Client`] per service, however many [`Session`]s it holds.

mod calls;
mod client;
mod dial;
mod driver;
mod error;
mod events;
mod meters;
mod monitor;
mod placer;
mod search;
mod session;
mod view;

pub use bytes::Bytes;
pub use client::{Builder, Client, Servers};
pub use error::{CallError, ConnectError};
pub use events::{Event, Events, Loss};
pub use monitor::Monitor;
pub use session::{Reply, Request, Session};
pub use zklb_registry::{Address, Service};
pub use zklb_wire::SessionId;
