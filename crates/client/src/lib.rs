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
//! A process needs one [`Client`] per service, however many [`Session`]s it holds. Its [`Builder`]
//! sets the [`Policy`], a timeout, the circuit breakers, retries and a bulkhead. A client and a session are tower services.

mod builder;
mod bulkhead;
mod call;
mod calls;
mod claim;
mod client;
mod dial;
mod driver;
mod error;
mod events;
mod lookout;
mod meters;
mod monitor;
mod placer;
mod request;
mod scope;
mod search;
mod session;
mod shared_roster;
#[doc(hidden)]
pub mod streams;
mod tower;
mod tuning;
mod view;

pub use builder::{Builder, Servers};
pub use bytes::Bytes;
pub use client::Client;
pub use error::{CallError, ConnectError};
pub use events::{Event, Events, Loss};
pub use monitor::Monitor;
pub use request::Request;
pub use scope::Scope;
pub use session::{Reply, Session};
pub use zklb_balance::{BreakerMode, BreakerState, Candidate, Policy};
pub use zklb_registry::{
    Address, Config, ConnectString, Credentials, Grants, Host, NodePath, ParseError, Service,
};
pub use zklb_tls::{ClientTls, ClientTlsBuilder, TlsError};
pub use zklb_wire::SessionId;
