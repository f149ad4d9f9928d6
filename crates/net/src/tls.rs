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

#[cfg(not(feature = "tls"))]
mod disabled;
#[cfg(feature = "tls")]
mod enabled;

#[cfg(not(feature = "tls"))]
pub use disabled::*;
#[cfg(feature = "tls")]
pub use enabled::*;
