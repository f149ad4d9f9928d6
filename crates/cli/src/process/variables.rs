//! Which `ZKLB_*` variable each flag reads.

use std::env;
use std::ffi::OsStr;

use clap::{Arg, ArgMatches, Command};

/// A command's own variable, and the one that stands in for it, which other commands read differently.
const FALLBACKS: [(&str, &str); 10] = [
    ("ZKLB_REQUEST_TIMEOUT", "ZKLB_TIMEOUT"),
    ("ZKLB_LOCK_TIMEOUT", "ZKLB_TIMEOUT"),
    ("ZKLB_STATUS_WATCH", "ZKLB_WATCH"),
    ("ZKLB_ELECT_WATCH", "ZKLB_WATCH"),
    ("ZKLB_SERVER_TLS_CA", "ZKLB_TLS_CA"),
    ("ZKLB_SERVER_TLS_CERT", "ZKLB_TLS_CERT"),
    ("ZKLB_SERVER_TLS_KEY", "ZKLB_TLS_KEY"),
    ("ZKLB_CLIENT_TLS_CA", "ZKLB_TLS_CA"),
    ("ZKLB_CLIENT_TLS_CERT", "ZKLB_TLS_CERT"),
    ("ZKLB_CLIENT_TLS_KEY", "ZKLB_TLS_KEY"),
];

/// `command`, with each flag reading the variable that applies to it in this environment.
pub(crate) fn choose(command: Command) -> Command {
    let command = command.mut_args(|flag| {
        let Some(own) = flag.get_env() else { return flag };
        let fallback = FALLBACKS.iter().find(|(name, _)| own == *name).map(|(_, shared)| *shared);
        match fallback {
            _ if is_set(own) => flag,
            Some(shared) if is_set(shared.as_ref()) => flag.env(shared),
            _ if env::var_os(own).is_some() => flag.env(None),
            // The help still names it.
            _ => flag,
        }
    });
    command.mut_subcommands(choose)
}

/// `VARIABLE=` means unset, as templates and compose files write it.
fn is_set(variable: &OsStr) -> bool {
    env::var_os(variable).is_some_and(|value| !value.is_empty()) && !is_injected(variable)
}

/// Kubernetes sets `X_PORT=tcp://…` for a Service called x, and a Docker link sets that and `X_NAME=/…`. No
/// flag has a variable of their other forms, such as `X_SERVICE_HOST` and `X_PORT_80_TCP`.
fn is_injected(variable: &OsStr) -> bool {
    let value = env::var(variable).unwrap_or_default();
    match variable.to_string_lossy().rsplit('_').next() {
        Some("PORT") => ["tcp://", "udp://", "sctp://"].iter().any(|url| value.starts_with(url)),
        Some("NAME") => value.starts_with('/'),
        _ => false,
    }
}

/// The injected variables that the command which was `found` would otherwise have read.
pub(super) fn injected(command: &Command, found: &ArgMatches) -> Vec<String> {
    let variables = flags_in_use(command, found).into_iter().filter_map(Arg::get_env);
    variables.filter(|name| is_injected(name)).map(|name| name.display().to_string()).collect()
}

/// The variable that `error` is about. clap names the flag even when the bad value came from its variable.
pub(super) fn blame(command: &Command, error: &clap::Error) -> Option<String> {
    let typed_only = without_variables(command.clone());
    let flag = flag_of(error)?;
    if typed_only.clone().try_get_matches().is_err_and(|it| flag_of(&it).as_ref() == Some(&flag)) {
        return None;
    }
    let found = typed_only.ignore_errors(true).try_get_matches().ok()?;
    let flags = flags_in_use(command, &found);
    let variable = flags.iter().find(|it| it.get_long() == Some(&flag))?.get_env()?;
    is_set(variable).then(|| variable.display().to_string())
}

/// The long name of the flag whose value is refused.
fn flag_of(error: &clap::Error) -> Option<String> {
    error.get(clap::error::ContextKind::InvalidValue)?;
    let usage = error.get(clap::error::ContextKind::InvalidArg)?.to_string();
    Some(usage.split(' ').next()?.strip_prefix("--")?.into())
}

fn without_variables(command: Command) -> Command {
    command.mut_args(|flag| flag.env(None)).mut_subcommands(without_variables)
}

/// Those of `command`, and of the subcommands that were `found`.
fn flags_in_use<'a>(command: &'a Command, found: &ArgMatches) -> Vec<&'a Arg> {
    let below = found
        .subcommand()
        .and_then(|(name, found)| Some(flags_in_use(command.find_subcommand(name)?, found)));
    command.get_arguments().chain(below.unwrap_or_default()).collect()
}
