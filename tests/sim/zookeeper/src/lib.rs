//! A model of ZooKeeper for the simulation: one [`Server`], and the part of `zookeeper-client`'s API that zklb
//! calls. The two talk over turmoil's network, so delays, partitions and pauses reach them as they reach the rest.
//!
//! It has znodes, versions, transactions, one-shot watches, and sessions that reconnect, expire and outlast a
//! restart of the server or a restore of its data. It has no quorum, lagging follower, ACL or password, and never removes an empty
//! container. `tests/suite/contract/rules.rs` holds both it and the real thing to the same rules.

mod access;
mod client;
mod connection;
mod protocol;
mod server;
mod tree;
mod types;

pub use access::*;
pub use client::*;
pub use server::{Server, Statistics};
pub use types::*;
