//! The real binaries and libraries against a real ZooKeeper. These tests check counts and outcomes;
//! times and memory are measured by `scripts/bench`.

mod bad_peers;
mod commands;
mod counters;
mod examples;
mod failover;
mod outage;
mod placement;
mod registry;
mod sessions;

#[cfg(target_os = "linux")]
mod curator;
#[cfg(target_os = "linux")]
mod resources;
