//! A model of ZooKeeper: one [`Server`], and a client that implements [`zklb_zk::Connection`]. The two talk over
//! turmoil's network, so delays, partitions and pauses affect them as they affect everything else.
//!
//! The model has znodes, versions, transactions, watches, and sessions that expire, can be resumed, and outlast a
//! restart of the server or a restore of its data. It has no quorum, lagging follower, ACL or password, and never
//! removes an empty container. `tests/suite/contract/rules.rs` holds it and real ZooKeeper to the same rules.

mod client;
mod protocol;
mod server;
mod tree;

pub use server::{Server, Statistics};

/// Makes the model the backend of `zklb-zk`, and forgets the messages of this thread's earlier runs.
pub(crate) fn install() {
    zklb_zk::set_backend(|options| Box::pin(client::connect(options)));
    protocol::forget_messages();
}
