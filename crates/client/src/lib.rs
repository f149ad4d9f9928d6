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
//!
//! A [`Connector`] places byte streams in the same way, for a protocol of your own, such as HTTP or gRPC.
//!
//! # Features
//!
//! | Feature | Default | Gives |
//! |---|---|---|
//! | `tls` | on | TLS to servers and to ZooKeeper |
//! | `metrics` | on | Prometheus metrics from a [`Monitor`] |
//! | `hyper` | on | A [`Connector`] is a connector for hyper and tonic |
//! | `serde` | off | `Session::invoke`, for requests that have types |

mod builder;
mod bulkhead;
mod client;
mod credentials;
mod discovery;
mod error;
mod key;
mod metrics;
mod monitor;
mod placement;
mod session;
mod stream;
mod tower;

pub use builder::{Builder, Servers};
pub use bytes::Bytes;
pub use client::Client;
pub use error::{CallError, ConnectError, Loss};
pub use monitor::Monitor;
pub use session::events::{Event, Events};
pub use session::reply_stream::ReplyStream;
pub use session::request::Request;
pub use session::scope::Scope;
pub use session::{Reply, Session};
pub use stream::{Connector, Stream, relay};
pub use zklb_balance::{BreakerMode, BreakerState, Candidate, CustomPolicy, Policy};
#[cfg(feature = "tls")]
pub use zklb_net::tls::{ClientTls, ClientTlsBuilder, TlsError};
pub use zklb_registry::{
    Address, Config, ConnectString, Credentials, Grants, Host, NodePath, ParseError, Service,
};
#[cfg(feature = "serde")]
pub use zklb_wire::Method;
pub use zklb_wire::SessionId;
