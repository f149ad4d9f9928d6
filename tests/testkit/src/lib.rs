//! What zklb's tests and benchmarks share. Everything here panics on failure, and says why.
#![allow(clippy::expect_used, clippy::panic, clippy::print_stderr, clippy::unwrap_used)]

pub mod conversations;
#[cfg(target_os = "linux")]
pub mod databases;
mod doubles;
mod faults;
pub mod http;
mod product;
pub mod simulation;
pub mod stock;
mod system;
mod tools;
pub mod traces;
mod wait;

pub use doubles::echo_server::{Behaviour, EchoServer, addresses, counts};
pub use doubles::greeter::{Greeter, greeted};
pub use doubles::peer::{hello, shake_hands, true_count};
pub use doubles::slow_client::SlowClient;
pub use doubles::test_server::TestServer;
pub use doubles::traffic::{Pace, Traffic};
#[cfg(target_os = "linux")]
pub use faults::control_relay::{ControlRelay, Step};
pub use faults::maintenance::{Backup, reconfigure};
pub use faults::proxy::{Fault, Proxy};
pub use product::cluster::{Cluster, spread};
pub use product::listener_process::ListenerProcess;
pub use product::runner::Runner;
pub use product::upgradable::{Upgradable, forwarder_table, listener_table, observer_table};
pub use product::work_server::WorkServer;
pub use rustix::process::Signal;
#[cfg(target_os = "linux")]
pub use system::host::Host;
#[cfg(target_os = "linux")]
pub use system::namespace::Namespace;
pub use system::process::{Process, binary, without_settings};
#[cfg(target_os = "linux")]
pub use system::procfs;
pub use tools::browser::Browser;
pub use tools::java::java;
pub use tools::pki::Pki;
pub use tools::program::{NOBODY, Program};
pub use tools::python_module::PythonModule;
pub use wait::{eventually, eventually_eq, in_time};
