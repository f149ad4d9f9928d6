//! A whole cluster under a seeded schedule of faults.
//!
//! Everyone appends what they see to one history, on one clock, and the checks read nothing else. The soak runs
//! this on real processes, and the simulation in `tests/sim` on simulated ones.
#![expect(missing_docs, reason = "only the simulation uses this crate")]

pub mod check;
pub mod history;
pub mod members;
#[cfg(all(feature = "processes", target_os = "linux"))]
mod processes;
pub mod schedule;
pub mod snapshot;
pub mod summary;
pub mod workload;

#[cfg(all(feature = "processes", target_os = "linux"))]
pub use processes::main;
