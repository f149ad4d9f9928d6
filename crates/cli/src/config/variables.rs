//! Which `ZKLB_*` variable each flag reads.

use std::env;
use std::ffi::OsStr;

use clap::{Arg, ArgMatches, Command};

/// Each pair is the variable of a server's or a client's flag, and the shared one that applies if that is unset.
const FALLBACKS: [(&str, &str); 6] = [
    ("ZKLB_SERVER_TLS_CA", "ZKLB_TLS_CA"),
    ("ZKLB_SERVER_TLS_CERT", "ZKLB_TLS_CERT"),
    ("ZKLB_SERVER_TLS_KEY", "ZKLB_TLS_KEY"),
    ("ZKLB_CLIENT_TLS_CA", "ZKLB_TLS_CA"),
    ("ZKLB_CLIENT_TLS_CERT", "ZKLB_TLS_CERT"),
    ("ZKLB_CLIENT_TLS_KEY", "ZKLB_TLS_KEY"),
];

/// Has each flag of `command` read the variable that applies in this environment: its own, its fallback, or none.
pub(super) fn resolve(command: Command) -> Command {
    let command = command.mut_args(|flag| {
        let Some(own) = flag.get_env() else { return flag };
        let fallback = FALLBACKS.iter().find(|(name, _)| own == *name).map(|(_, shared)| *shared);
        match fallback {
            _ if is_set(own) => flag,
            Some(shared) if is_set(shared.as_ref()) => flag.env(shared),
            _ if env::var_os(own).is_some() => flag.env(None),
            // The variable is absent, and stays on the flag so that the help names it.
            _ => flag,
        }
    });
    command.mut_subcommands(resolve)
}

/// An empty variable counts as unset, because templates and compose files write it so.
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

/// The injected variables that the command or its chosen subcommand would otherwise have read.
pub(super) fn injected(command: &Command, matches: &ArgMatches) -> Vec<String> {
    let variables = flags_in_use(command, matches).into_iter().filter_map(Arg::get_env);
    variables.filter(|name| is_injected(name)).map(|name| name.display().to_string()).collect()
}

/// The variable that supplied the value which `error` refuses, or `None` if that value was typed. clap names only the
/// flag in both cases, so the arguments are parsed again without variables.
pub(super) fn source_of(command: &Command, error: &clap::Error) -> Option<String> {
    let typed_only = without_variables(command.clone());
    if typed_only.clone().try_get_matches().is_err_and(|it| flag_of(&it) == flag_of(error)) {
        return None;
    }
    let matches = typed_only.ignore_errors(true).try_get_matches().ok()?;
    variable_of(flags_in_use(command, &matches), error)
}

/// The variable of the flag whose value `error` refuses, if that variable is set.
pub(super) fn variable_of<'a>(
    flags: impl IntoIterator<Item = &'a Arg>,
    error: &clap::Error,
) -> Option<String> {
    let name = flag_of(error)?;
    let variable = flags.into_iter().find(|flag| flag.get_long() == Some(&name))?.get_env()?;
    is_set(variable).then(|| variable.display().to_string())
}

/// The long name of the flag whose value `error` refuses.
fn flag_of(error: &clap::Error) -> Option<String> {
    error.get(clap::error::ContextKind::InvalidValue)?;
    let usage = error.get(clap::error::ContextKind::InvalidArg)?.to_string();
    Some(usage.split(' ').next()?.strip_prefix("--")?.into())
}

fn without_variables(command: Command) -> Command {
    command.mut_args(|flag| flag.env(None)).mut_subcommands(without_variables)
}

/// The flags of `command`, and of the subcommands that `matches` has chosen.
fn flags_in_use<'a>(command: &'a Command, matches: &ArgMatches) -> Vec<&'a Arg> {
    let below = matches
        .subcommand()
        .and_then(|(name, matches)| Some(flags_in_use(command.find_subcommand(name)?, matches)));
    command.get_arguments().chain(below.unwrap_or_default()).collect()
}
