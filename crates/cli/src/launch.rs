//! What every command does before and after its own work.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches};
use tokio::task::LocalSet;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::terminal::Log;

/// An exit status other than 1. As the context of an error it gives that error's line its status;
/// alone, it ends the command in silence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Status(pub(crate) u8);

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit status {}", self.0)
    }
}

#[derive(clap::Parser)]
struct CommandLine<Flags: clap::Args> {
    #[command(flatten)]
    flags: Flags,

    /// How much to log to stderr: off, error, warn, info or debug
    #[arg(long, env = "ZKLB_LOG", value_name = "LEVEL", default_value = "info", global = true)]
    #[arg(help_heading = None)]
    log: LevelFilter,
}

/// Parses the flags and runs `command`. A failure is one line on stderr, and exit status 2 for a
/// bad command line or, as a rule, 1 for anything else. `level` is the default of `--log`.
pub fn launch<Flags: clap::Args>(
    level: &'static str,
    command: impl AsyncFnOnce(Flags) -> anyhow::Result<()>,
) -> ExitCode {
    let interface = CommandLine::<Flags>::command().mut_arg("log", |log| log.default_value(level));
    let parsed =
        interface.try_get_matches().and_then(|found| CommandLine::from_arg_matches(&found));
    let (line, status) = match parsed {
        Ok(CommandLine { flags, log }) => match run(log, command(flags)) {
            Ok(()) => return ExitCode::SUCCESS,
            Err(error) => match error.downcast_ref::<Status>() {
                Some(Status(status)) => match error.chain().nth(1) {
                    Some(cause) => (format!("error: {cause}"), *status),
                    None => return ExitCode::from(*status),
                },
                None => (format!("error: {error:#}"), 1),
            },
        },
        Err(help) if !help.use_stderr() => help.exit(),
        Err(help) if help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            help.exit()
        }
        Err(error) => (in_one_line(&error), 2),
    };
    let _ = writeln!(io::stderr(), "{line}");
    ExitCode::from(status)
}

fn run(
    level: LevelFilter,
    command: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    // Our session reports what matters; the client library would log every retry.
    let chatter = if level >= LevelFilter::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    let filter = Targets::new().with_default(level).with_target("zookeeper_client", chatter);
    let format = tracing_subscriber::fmt::layer().with_target(false).with_writer(|| Log);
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

/// The cause and any tip, without the usage text.
fn in_one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let is_cause = |line: &&str| !line.starts_with("Usage:") && !line.starts_with("For more");
    let words = text.lines().take_while(is_cause).flat_map(str::split_whitespace);
    words.collect::<Vec<_>>().join(" ").replace(" tip:", "; tip:")
}
