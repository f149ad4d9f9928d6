//! The step between zklb and a command that it runs: a hidden subcommand that asks the kernel to kill it
//! if its parent dies, and then becomes the command. Doing that in `pre_exec` would need `unsafe`.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{self, Command};

use anyhow::anyhow;

use crate::process::exit::Status;

/// The name of the subcommand. It is unlike anything that people type, since clap suggests hidden subcommands too.
pub(crate) const EXEC: &str = "internal-exec";

#[derive(Debug, clap::Args)]
pub(crate) struct Exec {
    parent: u32,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(super) fn own_binary() -> io::Result<Command> {
    // The link works even if the binary was replaced while we waited for the lock.
    let linux = cfg!(target_os = "linux");
    Ok(Command::new(if linux { "/proc/self/exe".into() } else { std::env::current_exe()? }))
}

impl Exec {
    /// The command line that runs `command` so that it dies with this process.
    pub(crate) fn command(command: &[OsString]) -> io::Result<Command> {
        let mut exec = own_binary()?;
        exec.args([EXEC, &process::id().to_string(), "--"]).args(command);
        Ok(exec)
    }

    /// Returns only if the command could not be started.
    pub(crate) fn exec(self) -> anyhow::Error {
        #[cfg(target_os = "linux")]
        let _ =
            rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
        let Some((program, arguments)) =
            self.command.split_first().filter(|_| parent_id() == self.parent)
        else {
            return anyhow!("the zklb that started this has gone");
        };
        let error = Command::new(program).args(arguments).exec();
        let status = Status(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
        anyhow!("cannot run {program:?}: {error}").context(status)
    }
}
