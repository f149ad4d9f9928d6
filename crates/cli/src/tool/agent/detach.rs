//! `--detach`, by which a script or systemd's `ExecReload` learns whether an upgrade has worked.

use std::env;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Context;

use crate::process::launch::Status;

/// Runs this command line again as a process that outlives this one, and waits until it [announces](announce) itself.
pub(super) fn start() -> anyhow::Result<()> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).arg("--detached");
    // The agent has no other use for its stdin.
    let (mut announcement, writer) = io::pipe()?;
    let mut agent =
        command.stdin(writer).process_group(0).spawn().context("cannot start the agent")?;
    drop(command);
    if announcement.read_exact(&mut [0]).is_ok() {
        return Ok(());
    }
    // It has said why on the stderr that we share.
    let status =
        agent.wait()?.code().and_then(|code| code.try_into().ok()).filter(|code| *code != 0);
    Err(anyhow::Error::msg(Status(status.unwrap_or(1))))
}

pub(super) fn announce() {
    let _ = rustix::io::write(io::stdin(), b"\n");
}
