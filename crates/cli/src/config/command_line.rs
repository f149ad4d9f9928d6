//! Parsing the process's arguments and variables, and reporting a mistake in one line.

use std::env;
use std::error::Error;

use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, FromArgMatches};

use super::shared::Logging;
use super::variables;

/// The parsed flags whose values may contain a password, which an error must not repeat.
const SECRET_FLAGS: [&str; 4] =
    ["--check-send", "--check-http", "--check-command", "--work-metric-url"];

// This has no doc comment, which clap would take for the description of every command.
#[derive(clap::Parser)]
pub(crate) struct CommandLine<Flags: clap::Args> {
    #[command(flatten)]
    pub(crate) flags: Flags,

    #[command(flatten)]
    pub(crate) logging: Logging,

    /// The variables that Kubernetes or Docker has set. The caller warns of them once it has started the log.
    #[arg(skip)]
    pub(crate) ignored_variables: Vec<String>,
}

impl<Flags: clap::Args> CommandLine<Flags> {
    /// Exits the process if help or the version is asked for. `default_level` is the default of `--log`.
    pub(crate) fn read(default_level: &'static str) -> Result<Self, String> {
        let declared = Self::command().mut_arg("log", |log| log.default_value(default_level));
        let resolved = variables::resolve(declared.clone());
        let fill = |matches| {
            let ignored_variables = variables::injected(&declared, &matches);
            Ok(Self { ignored_variables, ..Self::from_arg_matches(&matches)? })
        };
        resolved.clone().try_get_matches().and_then(fill).map_err(|error| {
            if !error.use_stderr()
                || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
            {
                error.exit();
            }
            describe(&error, variables::source_of(&resolved, &error))
        })
    }
}

/// Condenses clap's error to one line, without the usage text. `variable` is where the bad value came from.
pub(super) fn describe(error: &clap::Error, variable: Option<String>) -> String {
    let text = error.to_string();
    let line = without_secrets(error, &text).unwrap_or_else(|| {
        let is_cause = |line: &&str| !line.starts_with("Usage:") && !line.starts_with("For more");
        let lines = text.trim_start_matches("error: ").lines().take_while(is_cause);
        Vec::from_iter(lines.flat_map(str::split_whitespace)).join(" ").replace(" tip:", "; tip:")
    });
    match variable {
        Some(variable) => format!("{line} (set by {variable})"),
        None => line,
    }
}

/// A message to use in place of the error's own `text`, if that could repeat a password or a private key.
fn without_secrets(error: &clap::Error, text: &str) -> Option<String> {
    if text.contains("-----BEGIN") {
        return Some("give the name of a PEM file, not what the file holds".into());
    }
    let argument = error.get(ContextKind::InvalidArg)?.to_string();
    if error.kind() == ErrorKind::UnknownArgument {
        // The shell splits unquoted text into further arguments.
        let is_typed =
            |flag: &&str| env::args_os().any(|it| it.to_string_lossy().starts_with(flag));
        let flag =
            SECRET_FLAGS.into_iter().find(is_typed).filter(|_| !argument.starts_with("--"))?;
        return Some(format!("an unexpected argument; put the text of {flag} in quotes"));
    }
    let cause =
        error.source().filter(|_| SECRET_FLAGS.iter().any(|flag| argument.starts_with(flag)))?;
    Some(format!("invalid value for '{argument}': {cause}"))
}
