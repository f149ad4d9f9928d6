//! Names, addresses and dials, the same for ZooKeeper, servers and programs.

mod dial;
mod keepalive;
mod local;
mod resolver;
mod route;

pub use dial::{connect, connect_with, is_local_fault, is_shortage};
pub use keepalive::{Doubt, Keepalive, SharedDoubt};
pub use local::{canonical, every_address, is_local, source_for};
pub use resolver::resolve;
pub use route::{reachable_at, route_to};
