//! How a lock is laid out in ZooKeeper: its path, the names and data of its nodes, and their order. There is no I/O
//! here.

pub(crate) mod name;
pub(crate) mod participant;
pub(crate) mod path;
pub(crate) mod position;
