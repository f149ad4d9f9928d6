//! Starting a successor, and knowing when there must be none.

use std::ffi::OsString;
use std::process::{self, Stdio};
use std::{env, fs};

use tokio::process::Command;
use zklb_log::{info, warn};

/// The programs that container engines run as process 1, and that exit when their first child does.
const INITS: [&str; 6] =
    ["docker-init", "podman-init", "tini", "tini-static", "dumb-init", "catatonit"];

/// The name by which this process was started. Unlike its executable's path, that leads to a newly installed binary.
pub(crate) fn own_name() -> OsString {
    env::args_os().next().unwrap_or_default()
}

/// Runs this process's command line again, as nginx does at SIGUSR2. The new process takes over at the control socket.
pub(crate) fn start_successor(extra_flag: Option<&str>) {
    let mut command = Command::new(own_name());
    command
        .args(env::args_os().skip(1).filter(|argument| argument != "--detached"))
        .args(extra_flag)
        .stdin(Stdio::null());
    match command.spawn() {
        Ok(mut child) => {
            info!("starting a new process to take over");
            tokio::spawn(async move {
                if let Some(status) = child.wait().await.ok().filter(|status| !status.success()) {
                    warn!("the new process has failed, with {status}; this one goes on");
                }
            });
        }
        Err(error) => warn!("cannot start {} to take over: {error}", own_name().display()),
    }
}

/// Whether this process's exit would end a container that the process with the id `successor` runs in too. A process
/// of another container has no id here.
pub(crate) fn would_end_container_of(successor: u32) -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let is_main_child = || {
        let first_child =
            read("/proc/1/task/1/children").split(' ').next().and_then(|it| it.parse().ok());
        INITS.contains(&read("/proc/1/comm").trim()) && first_child == Some(process::id())
    };
    successor != 0 && (process::id() == 1 || is_main_child())
}
