//! What every command does before and after its own work: read the flags, start the log and the runtime, and report a
//! failure.

use std::process::ExitCode;

use anyhow::Context;
use tokio::signal::unix::SignalKind;
use tokio::task::LocalSet;
use zklb_log::warn;

use crate::config::command_line::CommandLine;
use crate::process::exit::{BAD_COMMAND_LINE, Failure};
use crate::process::log::{self, Format};
use crate::process::rotation;

/// Reads the flags and runs `command`. `default_level` is the default of `--log`.
pub(crate) fn launch<Flags: clap::Args>(
    default_level: &'static str,
    command: impl AsyncFnOnce(Flags) -> anyhow::Result<()>,
) -> ExitCode {
    let CommandLine { flags, logging, ignored_variables } = match CommandLine::read(default_level) {
        Ok(command_line) => command_line,
        Err(message) => {
            return fail(
                Failure { message: Some(message), status: BAD_COMMAND_LINE },
                Format::Text,
            );
        }
    };
    let log = log::start(logging.log, logging.log_format);
    let outcome = logging.log_file.as_deref().map_or(Ok(()), log::use_file).and_then(|()| {
        for variable in ignored_variables {
            warn!("ignoring {variable}, whose value is from a Kubernetes Service or a Docker link");
        }
        block_on(async {
            let rotate = |_| rotation::on_signal(SignalKind::user_defined1());
            let _rotation = logging.log_file.as_ref().map(rotate).transpose()?;
            command(flags).await
        })
    });
    // This flushes the log, so that the reason for a failure is the last line.
    drop(log);
    outcome.map_or_else(|error| fail(error.into(), logging.log_format), |()| ExitCode::SUCCESS)
}

fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start the runtime")?;
    let outcome = LocalSet::new().block_on(&runtime, command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn fail(failure: Failure, format: Format) -> ExitCode {
    if let Some(message) = failure.message {
        log::report_failure(format, &message);
    }
    ExitCode::from(failure.status.0)
}
