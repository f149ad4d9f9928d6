//! The `work-server`, `client-runner` and `zklb` commands. Each function here is the whole `main` of one of them.
//!
//! Programs of your own use `zklb-server`, `zklb-client` and `zklb-sidecar`, as the commands do.

mod config;
mod launch;
mod process;
#[cfg(test)]
mod reference;
mod runner;
mod sidecars;
mod tool;
mod work_server;

use std::path::Path;
use std::process::ExitCode;

/// Runs `work-server` with this process's arguments and environment.
pub fn work_server_main() -> ExitCode {
    launch::launch("info", work_server::run)
}

/// Runs `client-runner` with this process's arguments and environment.
pub fn client_runner_main() -> ExitCode {
    launch::launch("info", runner::run)
}

/// Runs `zklb` with this process's arguments and environment. Under the name of one of the other two commands it runs
/// that, so that a package needs only one binary.
pub fn zklb_main() -> ExitCode {
    match Path::new(&process::upgrade::own_name()).file_name().and_then(|name| name.to_str()) {
        Some("work-server") => work_server_main(),
        Some("client-runner") => client_runner_main(),
        _ => launch::launch("warn", tool::run),
    }
}
