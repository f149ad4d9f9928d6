//! What zklb's tests and benchmarks share. Everything here panics on failure, and says why.
#![allow(clippy::expect_used, clippy::panic, clippy::print_stderr, clippy::unwrap_used)]

mod browser;
mod cluster;
#[cfg(target_os = "linux")]
mod control_relay;
mod greeter;
mod hoarder;
pub mod http;
mod java;
mod listening;
mod maintenance;
mod moody;
#[cfg(target_os = "linux")]
mod namespace;
mod peer;
mod pki;
mod process;
#[cfg(target_os = "linux")]
pub mod procfs;
mod program;
mod proxy;
mod runner;
mod serving;
pub mod simulation;
pub mod stock;
mod traffic;
mod upgradable;
mod wait;
mod work_server;

pub use browser::Browser;
pub use cluster::{Cluster, spread};
#[cfg(target_os = "linux")]
pub use control_relay::{ControlRelay, Step};
pub use greeter::{Greeter, greeted};
pub use hoarder::Hoarder;
pub use java::java;
pub use listening::Listening;
pub use maintenance::{Backup, reconfigure};
pub use moody::{Mood, Moody, addresses, counts};
#[cfg(target_os = "linux")]
pub use namespace::Namespace;
pub use peer::{hello, shake_hands, true_count};
pub use pki::Pki;
pub use process::{Process, binary};
pub use program::{NOBODY, Program};
pub use proxy::{Fault, Proxy};
pub use runner::Runner;
pub use rustix::process::Signal;
pub use serving::Serving;
pub use traffic::{Pace, Traffic};
pub use upgradable::{Upgradable, forwarder_table, listener_table, observer_table};
pub use wait::{eventually, eventually_eq, in_time};
pub use work_server::WorkServer;
