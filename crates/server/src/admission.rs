//! From an accepted socket to a counted connection, or to a refusal.
//!
//! [`accept`] takes the socket and applies the allow list. The connection is then [`pending`] while [`tls`] and the
//! [`handshake`] run. Only after those does the server's counter decide whether to admit it.

pub(crate) mod accept;
pub(crate) mod handshake;
pub(crate) mod origin;
pub(crate) mod pending;
pub(crate) mod port;
pub(crate) mod spare;
pub(crate) mod tls;
