//! What every command does before and after its own work.

use std::fmt;
use std::io::{self, ErrorKind};
use std::process::ExitCode;

use anyhow::Context;
use tokio::task::LocalSet;
use zklb_log::warn;

use crate::process::command_line::CommandLine;
use crate::process::log::{self, Format};

/// An exit status other than 1. As the context of an error it gives that error's line its status;
/// alone, it ends the command in silence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Status(pub(crate) u8);

pub(crate) const BAD_COMMAND_LINE: Status = Status(2);
/// What a shell reports of a command whose reader has gone.
const BROKEN_PIPE: u8 = 141;

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit status {}", self.0)
    }
}

/// Reads the flags and runs `command`. A failure is one line on stderr, and as a rule exit status 1.
/// `level` is the default of `--log`.
pub fn launch<Flags: clap::Args>(
    level: &'static str,
    command: impl AsyncFnOnce(Flags) -> anyhow::Result<()>,
) -> ExitCode {
    let (format, (cause, status)) = match CommandLine::read(level) {
        Ok(CommandLine { flags, log, log_format, injected }) => {
            let _flush = log::start(log, log_format);
            for variable in injected {
                warn!(
                    "ignoring {variable}, whose value is from a Kubernetes Service or a Docker link"
                );
            }
            (log_format, run(command(flags)).map_or_else(|e| verdict(&e), |()| (None, 0)))
        }
        Err(cause) => (Format::Text, (Some(cause), BAD_COMMAND_LINE.0)),
    };
    if let Some(cause) = cause {
        log::last_word(format, &cause);
    }
    ExitCode::from(status)
}

/// The line that would report `error`.
pub(crate) fn cause(error: &anyhow::Error) -> String {
    verdict(error).0.unwrap_or_default()
}

fn verdict(error: &anyhow::Error) -> (Option<String>, u8) {
    if let Some(Status(status)) = error.downcast_ref() {
        let causes = Vec::from_iter(error.chain().skip(1).map(ToString::to_string));
        ((!causes.is_empty()).then(|| causes.join(": ")), *status)
    } else if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == ErrorKind::BrokenPipe) {
        (None, BROKEN_PIPE)
    } else {
        (Some(format!("{error:#}")), 1)
    }
}

fn run(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start the runtime")?;
    let outcome = LocalSet::new().block_on(&runtime, command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

pub(crate) fn raise_descriptor_limit() -> anyhow::Result<u64> {
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")
}
