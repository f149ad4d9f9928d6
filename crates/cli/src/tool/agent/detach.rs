//! `--detach`, by which a script or systemd's `ExecReload` learns whether an upgrade has worked.
//!
//! The agent is the command's grandchild, and takes over only once the process between them has exited. It is then
//! systemd's own child. At a stop, systemd kills any other main process at once, with no time to drain.
//!
//! Like any daemon, the agent has a session of its own, and lets go of a terminal or a pipe once it serves. A caller
//! that collects its output, as ssh does, would otherwise wait for ever.

use std::env;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::Context;
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use zklb_log::warn;

use crate::process::exit::Status;
use crate::process::{log, rotation, upgrade};

/// The number of `--detached` flags that the agent itself has.
pub(super) const AGENT: u8 = 2;
const NULL: &str = "/dev/null";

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

/// Runs in the agent. Leaves the caller's session, and blocks until the intermediate process has exited.
pub(super) async fn become_daemon() {
    let _ = rustix::process::setsid();
    let _ = io::stdin().read(&mut [0]);
    // The successor of a detached agent has no stderr on which to say why it fails.
    let device = |metadata: io::Result<Metadata>| metadata.ok().map(|it| it.rdev());
    if device(metadata(io::stderr().as_fd())) == device(fs::metadata(NULL)) {
        let _ = log::leave_stderr().await;
    }
}

/// Runs in the agent. Lets go of the caller's streams, and tells the waiting command that the roles have started.
pub(super) async fn announce() {
    let waiting = io::stdin().as_fd().try_clone_to_owned();
    if let Err(error) = release_streams().await {
        warn!("cannot let go of stdout and stderr: {error}");
    }
    let _ = waiting.and_then(|it| File::from(it).write_all(b"\n"));
}

pub(super) fn keeps_stdout() -> bool {
    outlives_caller(io::stdout().as_fd())
}

async fn release_streams() -> io::Result<()> {
    let null = File::options().read(true).write(true).open(NULL)?;
    if !outlives_caller(io::stderr().as_fd()) {
        if log::leave_stderr().await? {
            let _ = writeln!(
                io::stderr(),
                "the log goes on in syslog; --log-file would name a file for it"
            );
        }
        dup2_stderr(&null)?;
    }
    if !keeps_stdout() {
        dup2_stdout(&null)?;
    }
    // A log at a path such as /dev/stderr would otherwise still hold the caller's pipe.
    rotation::reopen();
    Ok(dup2_stdin(&null)?)
}

/// Whether `stream` is a file or systemd's journal, whose end nobody waits for.
fn outlives_caller(stream: BorrowedFd<'_>) -> bool {
    metadata(stream).is_ok_and(|it| {
        it.is_file() || env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", it.dev(), it.ino()))
    })
}

fn metadata(stream: BorrowedFd<'_>) -> io::Result<Metadata> {
    File::from(stream.try_clone_to_owned()?).metadata()
}

fn run_again(stdin: Stdio) -> anyhow::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command.arg0(upgrade::own_name()).args(env::args_os().skip(1)).arg("--detached");
    command.stdin(stdin).spawn().context("cannot start the agent")
}
