//! `--detach`, by which a script or systemd's `ExecReload` learns whether an upgrade has worked.

use std::env;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::Context;

use crate::process::launch::Status;

/// Runs this command line again as a process that outlives this one, and waits until it [announces](announce) itself.
pub(super) fn start() -> anyhow::Result<()> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).arg("--detached");
    let agent = command.stdin(Stdio::null()).stdout(Stdio::piped()).process_group(0).spawn();
    let mut agent = agent.context("cannot start the agent")?;
    if agent.stdout.take().is_some_and(|mut output| output.read_exact(&mut [0]).is_ok()) {
        return Ok(());
    }
    // It has said why on the stderr that we share.
    let status =
        agent.wait()?.code().and_then(|code| code.try_into().ok()).filter(|code| *code != 0);
    Err(anyhow::Error::msg(Status(status.unwrap_or(1))))
}

pub(super) fn announce() {
    let _ = io::stdout().write_all(b"\n");
}
