//! `--detach`, by which a script or systemd's `ExecReload` learns whether an upgrade has worked.
//!
//! The agent is the command's grandchild, and takes over only once the process between them has exited. It is then
//! systemd's own child. At a stop, systemd kills any other main process at once, with no time to drain.

use std::env;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::Context;

use crate::process::exit::Status;

/// The number of `--detached` flags that the agent itself has.
pub(super) const AGENT: u8 = 2;

/// Runs in the command that the user typed. Starts the agent, and waits until it [announces](announce) itself.
pub(super) fn start() -> anyhow::Result<()> {
    // The agent has no other use for its stdin.
    let (mut agent, stdin) = UnixStream::pair()?;
    run_again(OwnedFd::from(stdin).into())?.wait()?;
    // An agent that has failed has said why on the stderr that we share.
    let announcement = agent.shutdown(Shutdown::Write).and_then(|()| agent.read_exact(&mut [0]));
    announcement.map_err(|_| anyhow::Error::msg(Status(1)))
}

/// Runs in the intermediate process. Starts the agent, after which the caller exits.
pub(super) fn spawn_agent() -> anyhow::Result<()> {
    run_again(Stdio::inherit()).map(drop)
}

/// Runs in the agent. Blocks until the intermediate process has exited.
pub(super) fn wait_until_orphaned() {
    let _ = io::stdin().read(&mut [0]);
}

/// Runs in the agent. Tells the waiting command that the roles have started.
pub(super) fn announce() {
    let _ = rustix::io::write(io::stdin(), b"\n");
}

fn run_again(stdin: Stdio) -> anyhow::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).arg("--detached");
    command.stdin(stdin).process_group(0).spawn().context("cannot start the agent")
}
