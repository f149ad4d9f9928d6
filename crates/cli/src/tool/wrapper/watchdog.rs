//! A process that kills the command if the wrapper dies. The kernel's parent-death signal does that too,
//! but is cleared when the command changes its user or group.
//!
//! The watchdog's stdin is a pipe that only the wrapper holds open. Its stdout is a pidfd of the command,
//! which unlike a process id can never come to mean another process.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use rustix::process::Pid;

use super::exec::own_binary;

/// Unlike anything that people type, since clap suggests hidden subcommands too.
pub(crate) const WATCHDOG: &str = "tether-watchdog";

/// The wrapper's end. Dropping it has the command killed.
pub(super) struct Watchdog(Child);

impl Watchdog {
    /// `command` must be a child of ours that has not been reaped.
    pub(super) fn start(command: Pid) -> io::Result<Self> {
        let mut watchdog = own_binary()?;
        watchdog.arg(WATCHDOG).stdin(Stdio::piped()).stdout(pidfd(command)?).stderr(Stdio::null());
        // In a group of its own, it gets neither Ctrl-C nor Ctrl-Z.
        watchdog.process_group(0).spawn().map(Self)
    }

    pub(super) fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    /// Kills and reaps the watchdog, which must not have been reaped already.
    pub(super) fn stop(mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[cfg(target_os = "linux")]
fn pidfd(process: Pid) -> io::Result<OwnedFd> {
    Ok(rustix::process::pidfd_open(process, rustix::process::PidfdFlags::empty())?)
}

#[cfg(not(target_os = "linux"))]
fn pidfd(_: Pid) -> io::Result<OwnedFd> {
    Err(io::ErrorKind::Unsupported.into())
}

/// The hidden subcommand that is the watchdog.
pub(crate) fn watch() -> anyhow::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    #[cfg(target_os = "linux")]
    rustix::process::pidfd_send_signal(io::stdout(), rustix::process::Signal::KILL)?;
    Ok(())
}
