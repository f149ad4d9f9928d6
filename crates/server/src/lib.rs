//! Serves long-lived sessions, and publishes how many it has so that clients can balance them.
//!
//! ```no_run
//! use zklb_server::{Request, Server, Service, stop_signal};
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let service = Service::new("127.0.0.1:2181", "work")?;
//!     let server = Server::builder().register(service).stateless(true).bind(18080).await?;
//!     let echo = |request: Request| async { Ok(request.into_payload()) };
//!     server.serve(move |_session| echo, stop_signal()?).await;
//!     Ok(())
//! }
//! ```
//!
//! Each session gets a [`Handler`] of its own, and a [`Session`] through which to push.
//! A session moves between servers to keep them level if its server is [stateless](Builder::stateless), or once its handler has
//! told the next one what it must know by [`Session::leave_state`]. Requests run in order, unless the handler is [`Concurrent`]. [`Server::serve_with`] can
//! check a client's credentials first. With [`Server::keys`], all the sessions of a room or a document reach one value on one server.
//!
//! An [`Acceptor`] does the same for a server with a protocol of its own, such as HTTP or gRPC. To build a proxy
//! or another kind of server on this crate, see [`extension`].
//!
//! # Features
//!
//! | Feature | Default | Gives |
//! |---|---|---|
//! | `tls` | on | TLS to clients and to ZooKeeper |
//! | `metrics` | on | Prometheus metrics from a [`Monitor`] |
//! | `serde` | off | `Typed` and `Router`, for requests that have types |
//! | `axum` | off | An [`Acceptor`] is a listener for `axum::serve` |
//! | `tonic` | off | An [`Acceptor`] is the incoming connections of a tonic server |

mod admission;
mod builder;
mod error;
pub mod extension;
mod keys;
mod lifecycle;
mod monitor;
mod own_waker;
mod presence;
mod rebalance;
mod session;
mod stage;
mod state;
mod stream;
pub mod testing;

pub use builder::Builder;
pub use builder::networks::{Networks, NetworksError};
pub use bytes::Bytes;
pub use error::{BindError, PushError};
pub use keys::Keys;
pub use keys::key::{Key, KeyGuard, KeyLost, Keyed};
pub use lifecycle::signal::stop_signal;
pub use monitor::{Monitor, NotReady};
pub use session::Session;
pub use session::failure::{Denied, Failure, Rejection};
pub use session::handler::{Concurrency, Concurrent, Handler, handler_fn};
pub use session::request::Request;
pub use session::server::Server;
pub use state::work::WorkReporter;
pub use stream::acceptor::Acceptor;
pub use stream::counted::Stream;
#[cfg(feature = "tls")]
pub use zklb_net::tls::{ClientTls, ClientTlsBuilder, ServerTls, ServerTlsBuilder, TlsError};
pub use zklb_protocols::StreamProtocol;
pub use zklb_registry::settings::Balance;
pub use zklb_registry::{
    Address, Config, ConnectString, Credentials, Grants, Host, NodePath, ParseError, Service,
};
pub use zklb_wire::SessionId;
#[cfg(feature = "serde")]
pub use {
    session::router::{Routed, Router},
    session::typed::{Typed, json},
    zklb_wire::Method,
};
