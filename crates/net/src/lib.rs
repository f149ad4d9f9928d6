//! The network under zklb's other crates: addresses, names, dials, keepalive, TLS and backoff.
//!
//! Programs need not depend on this crate. The other crates re-export what their users need.

mod address;
mod backoff;
mod dial;
mod keepalive;
mod local;
mod parse_error;
mod resolver;
pub mod sys;
#[cfg_attr(not(feature = "tls"), path = "tls/disabled.rs")]
pub mod tls;

pub use address::{Address, Host, address_list, host_and_port};
pub use backoff::Backoff;
pub use dial::{connect, connect_with, is_local_fault, is_shortage};
pub use keepalive::{Keepalive, KeepaliveTrigger, SharedKeepaliveTrigger};
pub use local::{canonical, every_address, is_local, reachable_at, route_to, source_for};
pub use parse_error::ParseError;
pub use resolver::resolve;
