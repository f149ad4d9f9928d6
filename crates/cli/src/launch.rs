//! What every command does before and after its own work.

use std::fmt;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Context;
use tokio::task::LocalSet;
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::NonBlockingBuilder;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::command_line::CommandLine;
use crate::terminal::Log;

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
    let (line, status) = match CommandLine::read(level) {
        Ok(CommandLine { flags, log }) => {
            run(log, command(flags)).map_or_else(|e| verdict(&e), |()| (None, 0))
        }
        Err(line) => (Some(line), BAD_COMMAND_LINE.0),
    };
    if let Some(line) = line {
        let _ = writeln!(io::stderr(), "{line}");
    }
    ExitCode::from(status)
}

fn verdict(error: &anyhow::Error) -> (Option<String>, u8) {
    if let Some(Status(status)) = error.downcast_ref() {
        (error.chain().nth(1).map(|cause| format!("error: {cause}")), *status)
    } else if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == ErrorKind::BrokenPipe) {
        (None, BROKEN_PIPE)
    } else {
        (Some(format!("error: {error:#}")), 1)
    }
}

fn run(
    level: LevelFilter,
    command: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    // Our session reports what matters; the client library would log every retry.
    let chatter = if level >= LevelFilter::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    let filter = Targets::new().with_default(level).with_target("zookeeper_client", chatter);
    // A stalled reader of the log costs lines of it, and never holds up a session.
    let (log, _flush) = NonBlockingBuilder::default().buffered_lines_limit(1024).finish(Log);
    let format = tracing_subscriber::fmt::layer().with_target(false).with_writer(log);
    tracing_subscriber::registry()
        .with(format.with_ansi(io::stderr().is_terminal()))
        .with(filter)
        .init();

    let runtime = tokio::runtime::Runtime::new().context("cannot start the runtime")?;
    let outcome = LocalSet::new().block_on(&runtime, command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

pub(crate) fn raise_descriptor_limit() -> anyhow::Result<u64> {
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")
}
