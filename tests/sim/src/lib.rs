//! zklb's real clients and servers on turmoil's network and clock. Everything here panics on failure.
//!
//! A [`World`] has hosts, and faults for them and their links. A [`Cluster`] puts ZooKeeper's model, servers and
//! clients into one. [`soak`] runs the soak's workload there, under its schedule of faults. A seed fixes the faults,
//! the network and every random choice, so on one build it repeats its run exactly.
//!
//! This is a workspace of its own, because it builds zklb's crates with `--cfg zklb_sim`, which puts turmoil behind
//! `zklb_net::sys`, and on a model of ZooKeeper. `tests/suite/contract/rules.rs` holds that model and the real one to
//! the same rules.
//!
//! There is no TLS, relay, quorum or ACL. Computing takes no time, unless a scenario starves a process. A paused server
//! accepts no connections, whereas a real one's kernel would.

#[cfg(not(all(zklb_sim, tokio_unstable)))]
compile_error!("run cargo in tests/sim, with RUSTFLAGS unset, or use scripts/simulate");

mod cluster;
mod host;
pub mod keys;
mod network;
mod runner;
pub mod soak;
mod wait;
mod world;
pub mod zookeeper;

pub use cluster::{Cluster, SimServer, counts, spread};
pub use host::Host;
pub use network::{Network, Partition};
pub use runner::Runner;
pub use wait::{eventually, eventually_eq, in_time};
pub use world::{World, simulate};
