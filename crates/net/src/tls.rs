//! TLS for zklb's sessions, streams and ZooKeeper connections, from PEM files that can be read again.
//!
//! ```no_run
//! use zklb_net::tls::{ClientTls, ServerTls};
//!
//! # fn main() -> Result<(), zklb_net::tls::TlsError> {
//! let server = ServerTls::builder("server.crt", "server.key").client_ca("ca.crt").load()?;
//! let client = ClientTls::builder("ca.crt").identity("client.crt", "client.key").load()?;
//!
//! // After the files have been renewed. Connections that are open stay, unless their peer is now revoked.
//! server.reload()?;
//! # Ok(()) }
//! ```
//!
//! It speaks TLS 1.2 and 1.3. No session is resumed, so each connection is checked against the files as
//! they were last read.
//!
//! What only zklb's crates call is a function rather than a method, which keeps it off the types that they re-export.

mod client;
mod error;
mod fault;
mod identity;
mod pem;
mod provider;
mod revocation;
mod server;
mod transport;
mod trust;
mod trust_settings;

pub use client::{ClientTls, ClientTlsBuilder, PemTexts, connect, pem_texts};
pub use error::TlsError;
pub use fault::is_tls_fault;
pub use revocation::RevocationFlag;
pub use rustls;
pub use server::{ServerTls, ServerTlsBuilder, accept, authenticates_clients};
pub use transport::Transport;
