//! A check that runs a command. Its output is discarded, since it may repeat a password.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::{env, thread};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process_group, waitpgid};
use tokio::process::Command;
use zklb_registry::Address;

use super::error::ProbeError;

/// A shell's statuses for a command that it cannot run.
const NOT_EXECUTABLE: i32 = 126;
const NOT_FOUND: i32 = 127;

/// Kills what is left of a command, so that checks which hang cannot pile up.
struct ProcessGroup(Option<Pid>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let Some(group) = self.0 else { return };
        // A container's first process inherits every orphan, which stays a zombie until it is reaped.
        if kill_process_group(group, Signal::KILL).is_ok() && getpid().is_init() {
            let reap = move || while waitpgid(group, WaitOptions::empty()).is_ok() {};
            let _ = thread::Builder::new().spawn(reap);
        }
    }
}

pub(super) async fn check(text: &str, program: &Address) -> Result<(), ProbeError> {
    let mut command = Command::new("/bin/sh");
    command.arg("-c").arg(text).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    // Our own settings may hold secrets, and systemd would take the command's notifications for ours.
    let is_ours = |name: &str| name.starts_with("ZKLB_") || name == "NOTIFY_SOCKET";
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_ours)) {
        command.env_remove(name);
    }
    command.env("ZKLB_PROGRAM", program.to_string());
    command.env("ZKLB_PROGRAM_HOST", program.host().as_str());
    command.env("ZKLB_PROGRAM_PORT", program.port().to_string());
    let mut child = command.process_group(0).spawn().map_err(ProbeError::Spawn)?;
    let _group = ProcessGroup(child.id().and_then(|id| Pid::from_raw(id.cast_signed())));
    let status = child.wait().await.map_err(ProbeError::Spawn)?;
    let fault = match (status.code(), status.signal()) {
        (Some(0), _) => return Ok(()),
        (Some(NOT_EXECUTABLE), _) => "is not executable".into(),
        (Some(NOT_FOUND), _) => "is not found".into(),
        (Some(code), _) => format!("ends with status {code}"),
        (None, signal) => format!("is killed by signal {}", signal.unwrap_or_default()),
    };
    Err(ProbeError::Wrong(format!("its check command {fault}")))
}
