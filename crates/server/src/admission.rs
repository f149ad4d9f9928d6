//! From an accepted socket to a counted connection, or to a refusal.

pub(crate) mod accept;
pub(crate) mod handshake;
pub(crate) mod origin;
pub(crate) mod pending;
pub(crate) mod port;
pub(crate) mod tls;
