//! What clients and servers take from the operating system: sockets, tasks, clocks and unique ids.
//!
//! The simulation in `tests/sim` builds with `--cfg zklb_sim`, which puts turmoil behind these names. For a
//! seed to repeat a run, code that is simulated takes them from here, its monotonic time from tokio, and its
//! other randomness from fastrand. It also never iterates over a `HashMap`.

mod descriptors;
#[cfg_attr(not(zklb_sim), path = "sys/real.rs")]
#[cfg_attr(zklb_sim, path = "sys/simulated.rs")]
mod system;

pub use descriptors::{DescriptorBudget, Reservation, SetAside};
pub use system::*;

/// A TCP connection, with or without TLS.
pub type Transport = crate::tls::Transport<TcpStream>;

/// What the connections of a listening socket carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// Frames, with heartbeats among them.
    Frames,
    /// Any bytes, perhaps in bulk.
    Bytes,
}
