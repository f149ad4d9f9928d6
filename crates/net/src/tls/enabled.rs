//! TLS by rustls.
//!
//! What only zklb's crates call is a function rather than a method, which keeps it off the types that
//! they re-export.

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
pub use revocation::Standing;
pub use rustls;
pub use server::{ServerTls, ServerTlsBuilder, accept, accept_offering, authenticates_clients};
pub use transport::Transport;
