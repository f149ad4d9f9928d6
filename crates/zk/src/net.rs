//! Names and addresses, the same for ZooKeeper, servers and programs.

mod dial;
mod local;
mod resolver;

pub use dial::{connect, connect_with, is_local_fault};
pub use local::{canonical, every_address, is_local, source_for};
pub use resolver::resolve;
