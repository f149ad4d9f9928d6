//! The soak on real processes and a real ensemble.
//!
//! The runner starts three ZooKeeper nodes, two real agents, and the workers, which are this executable in the roles of
//! [`Role`](crate::members::Role). It injects faults in phases. After each it waits for the cluster to settle, and
//! records a snapshot.

mod agent;
mod cluster;
mod command;
mod runner;
mod workers;

pub use command::main;
