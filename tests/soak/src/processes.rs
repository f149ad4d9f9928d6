//! The soak on real processes and a real ensemble.
//!
//! The runner starts three ZooKeeper nodes, two real agents, and the workers, which are this executable in the roles of
//! [`Role`](crate::members::Role). It injects faults in phases. After each it waits for the cluster to settle, and
//! records a snapshot.

mod workers;
mod agent;
mod command;
mod runner;
mod cluster;

pub use command::main;
