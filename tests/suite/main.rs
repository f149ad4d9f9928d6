//! The real binaries and libraries against a real ZooKeeper. These tests check counts and outcomes;
//! times and memory are measured by `scripts/bench`.

mod acceptors;
mod admin;
mod architecture;
mod bad_peers;
mod breakers;
mod buffers;
mod cache;
mod commands;
mod concurrency;
mod connections;
mod contract;
mod counters;
mod departures;
mod drains;
mod election;
mod examples;
mod failover;
mod fleets;
mod foreign;
mod forwarders;
mod holders;
mod lock_faults;
mod locks;
mod logins;
mod metadata;
mod moves;
mod neighbours;
mod outage;
mod placement;
mod policies;
mod rebalancing;
mod reconnects;
mod registry;
mod releases;
mod reply_streams;
mod requests;
mod revocation;
mod samples;
mod server_settings;
mod sessions;
mod settings;
mod shared_session;
mod status;
mod streams;
mod tls;
mod tls_files;
mod transactions;

#[cfg(target_os = "linux")]
mod access;
#[cfg(target_os = "linux")]
mod access_log;
#[cfg(target_os = "linux")]
mod agent_checks;
#[cfg(target_os = "linux")]
mod agents;
#[cfg(target_os = "linux")]
mod daemon;
#[cfg(target_os = "linux")]
mod dashboard;
#[cfg(target_os = "linux")]
mod databases;
#[cfg(target_os = "linux")]
mod floods;
#[cfg(target_os = "linux")]
mod health;
#[cfg(target_os = "linux")]
mod keys;
mod load;
#[cfg(target_os = "linux")]
mod namespaces;
#[cfg(target_os = "linux")]
mod observers;
#[cfg(target_os = "linux")]
mod peers;
#[cfg(target_os = "linux")]
mod programs;
#[cfg(target_os = "linux")]
mod protocols;
#[cfg(target_os = "linux")]
mod python;
#[cfg(target_os = "linux")]
mod resources;
#[cfg(target_os = "linux")]
mod rollouts;
#[cfg(target_os = "linux")]
mod spares;
#[cfg(target_os = "linux")]
mod two_hosts;
#[cfg(target_os = "linux")]
mod upgrades;
#[cfg(target_os = "linux")]
mod work;
#[cfg(target_os = "linux")]
mod wrappers;
