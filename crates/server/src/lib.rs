//! Serves long-lived sessions, and publishes how many it has so that clients can balance them.
//!
//! ```no_run
//! use zklb_server::{Request, Server, Service, stop_signal};
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let service = Service::new("127.0.0.1:2181", "work")?;
//!     let server = Server::builder().register(service).bind(18080).await?;
//!     let echo = |request: Request| async { Ok(request.into_payload()) };
//!     server.serve(move |_session| echo, stop_signal()?).await;
//!     Ok(())
//! }
//! ```
//!
//! Each session gets a [`Handler`] of its own, and a [`Session`] through which to push.
//! Sessions move between servers to keep them level, and a handler hands over to the next one with
//! [`Session::leave_state`].

mod accept;
mod builder;
mod connection;
mod deputy;
mod error;
mod gate;
mod handler;
mod handshake;
mod inbox;
mod lobby;
mod mail;
mod meters;
mod monitor;
mod mover;
mod offers;
mod orders;
mod presence;
mod roll;
mod room;
mod route;
mod server;
mod session;
mod shared;
mod signal;
mod socket;
#[doc(hidden)]
pub mod streams;
mod tally;
mod term;
mod workload;

pub use builder::Builder;
pub use bytes::Bytes;
pub use error::{BindError, PushError};
pub use handler::{Failure, Handler, Rejection, Request};
pub use monitor::{Monitor, NotReady};
pub use server::Server;
pub use session::Session;
pub use signal::stop_signal;
pub use zklb_registry::{
    Address, Config, ConnectString, Credentials, Grants, Host, NodePath, ParseError, Service,
};
pub use zklb_tls::{ClientTls, ClientTlsBuilder, ServerTls, ServerTlsBuilder, TlsError};
pub use zklb_wire::SessionId;
