//! Reading flags, from the command line and from `ZKLB_*` variables.

use std::collections::HashMap;
use std::env;
use std::error::Error;

use anyhow::anyhow;
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command, CommandFactory, FromArgMatches};
use tracing::level_filters::LevelFilter;

use crate::process::launch::BAD_COMMAND_LINE;
use crate::process::log::Format;
use crate::process::variables;

/// The flag whose value may have a password in it.
const HOLDS_SECRETS: &str = "--check-send";

#[derive(clap::Parser)]
pub(crate) struct CommandLine<Flags: clap::Args> {
    #[command(flatten)]
    pub(crate) flags: Flags,

    /// How much to log to stderr: off, error, warn, info or debug
    #[arg(long, env = "ZKLB_LOG", value_name = "LEVEL", default_value = "info", global = true)]
    #[arg(help_heading = None)]
    pub(crate) log: LevelFilter,

    /// Log for people, or as a line of JSON for each event
    #[arg(long, env = "ZKLB_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    #[arg(global = true, help_heading = None, ignore_case = true)]
    pub(crate) log_format: Format,

    /// The variables that were ignored, to warn of once there is a log.
    #[arg(skip)]
    pub(crate) injected: Vec<String>,
}

impl<Flags: clap::Args> CommandLine<Flags> {
    /// Exits after printing any help. `level` is the default of `--log`, and an error is one line.
    pub(crate) fn read(level: &'static str) -> Result<Self, String> {
        let interface = Self::command().mut_arg("log", |log| log.default_value(level));
        let chosen = variables::choose(interface.clone());
        let read = |found| {
            let injected = variables::injected(&interface, &found);
            Ok(Self { injected, ..Self::from_arg_matches(&found)? })
        };
        chosen.clone().try_get_matches().and_then(read).map_err(|error| {
            if !error.use_stderr()
                || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
            {
                error.exit();
            }
            match variables::blame(&chosen, &error) {
                Some(variable) => format!("{} (set by {variable})", in_one_line(&error)),
                None => in_one_line(&error),
            }
        })
    }
}

/// The cause and any tip, without the usage text.
pub(crate) fn in_one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    if text.contains("-----BEGIN") {
        return "give the name of a PEM file, not what the file holds".into();
    }
    if let Some(problem) = without_secrets(error) {
        return problem;
    }
    let is_cause = |line: &&str| !line.starts_with("Usage:") && !line.starts_with("For more");
    let words = text
        .trim_start_matches("error: ")
        .lines()
        .take_while(is_cause)
        .flat_map(str::split_whitespace);
    words.collect::<Vec<_>>().join(" ").replace(" tip:", "; tip:")
}

/// What to say in place of `error`, if that could repeat a password.
fn without_secrets(error: &clap::Error) -> Option<String> {
    let argument = error.get(ContextKind::InvalidArg)?.to_string();
    if error.kind() == ErrorKind::UnknownArgument {
        // Text that was left unquoted comes apart into further arguments.
        let is_typed = env::args_os().any(|it| it.to_string_lossy().starts_with(HOLDS_SECRETS));
        return (is_typed && !argument.starts_with("--"))
            .then(|| format!("an unexpected argument; put the text of {HOLDS_SECRETS} in quotes"));
    }
    let cause = error.source().filter(|_| argument.starts_with(HOLDS_SECRETS))?;
    Some(format!("invalid value for '{argument}': {cause}"))
}

/// Which flags were typed. An exported variable is meant for many commands, so it must neither
/// overrule nor clash with what is typed for this one.
///
/// It must be the first field, because the others take their values out of the matches.
#[derive(Debug, Default)]
pub(crate) struct Typed(HashMap<String, ValueSource>);

impl Typed {
    pub(crate) fn has(&self, flag: &str) -> bool {
        self.0.get(flag) == Some(&ValueSource::CommandLine)
    }

    /// Whether it was typed or its variable is set.
    pub(crate) fn is_set(&self, flag: &str) -> bool {
        self.0.get(flag).is_some_and(|source| *source != ValueSource::DefaultValue)
    }

    pub(crate) fn forbid_both(&self, one: &str, other: &str) -> anyhow::Result<()> {
        self.refuse(self.has(other), &[one], &format!("cannot be used with --{other}"))
    }

    /// Fails if `applies` and one of `flags` was typed.
    pub(crate) fn refuse(
        &self,
        applies: bool,
        flags: &[&str],
        problem: &str,
    ) -> anyhow::Result<()> {
        match flags.iter().find(|flag| applies && self.has(flag)) {
            Some(flag) => Err(anyhow!("--{flag} {problem}").context(BAD_COMMAND_LINE)),
            None => Ok(()),
        }
    }

    /// Of the values of two flags that exclude each other, keeps one at most.
    pub(crate) fn either<A, B>(
        &self,
        (one, a): (&str, Option<A>),
        (other, b): (&str, Option<B>),
    ) -> anyhow::Result<(Option<A>, Option<B>)> {
        self.forbid_both(one, other)?;
        match (a.filter(|_| !self.has(other)), b.filter(|_| !self.has(one))) {
            (Some(_), Some(_)) => {
                let error =
                    anyhow!("the variables of --{one} and --{other} are both set; unset one");
                Err(error.context(BAD_COMMAND_LINE))
            }
            values => Ok(values),
        }
    }
}

impl FromArgMatches for Typed {
    fn from_arg_matches(found: &ArgMatches) -> Result<Self, clap::Error> {
        let source =
            |id: &clap::Id| Some((id.as_str().replace('_', "-"), found.value_source(id.as_str())?));
        Ok(Self(found.ids().filter_map(source).collect()))
    }

    fn update_from_arg_matches(&mut self, found: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(found).map(|typed| *self = typed)
    }
}

impl clap::Args for Typed {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
