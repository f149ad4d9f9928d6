//! Checking each key of the agent's file by itself, against the definition of the setting that it names.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::path::{self, Path};
use std::sync::LazyLock;

use clap::{Arg, Command, ValueHint};

use super::file::{Entry, File, TableKind, nearest};
use crate::config::client::{LISTENER, SESSION_CLIENT};
use crate::config::role::{Role, flags_of};
use crate::config::server::{FORWARDER, FRAMED_SERVER, OBSERVER};
use crate::config::shared::{Logging, ProcessConfig};
use crate::config::sources::Sources;
use crate::config::zookeeper::ZooKeeperConfig;

/// The settings that an agent has once. Their keys go only at the top of the file.
pub(crate) static AGENT: Role = Role {
    name: "agent",
    selector: None,
    flags: LazyLock::new(|| {
        [flags_of::<ProcessConfig>(), flags_of::<ZooKeeperConfig>(), flags_of::<Logging>()].concat()
    }),
};

/// Checks every entry of `file`, and normalizes its value.
pub(super) fn check(file: &mut File) -> anyhow::Result<()> {
    let folder = path::absolute(&file.path)?.parent().map(Path::to_owned).unwrap_or_default();
    let top = file.top.iter_mut().map(|entry| (None, entry));
    let in_tables = file.tables.iter_mut().flat_map(|table| {
        let kind = Some(table.kind);
        table.entries.iter_mut().map(move |entry| (kind, entry))
    });
    let outcome = top.chain(in_tables).try_for_each(|(table, entry)| {
        let checked =
            definition(&entry.key, table).and_then(|flag| normalize(entry, flag, &folder));
        checked.map_err(|problem| (entry.line, problem))
    });
    outcome.map_err(|(line, problem)| file.error(line, problem))
}

/// The definition of `key` in a table of this kind, or at the top of the file for `None`.
fn definition(key: &str, table: Option<TableKind>) -> Result<&'static Arg, String> {
    let roles: &[&'static Role] = match table {
        None => &[&AGENT, &FORWARDER, &OBSERVER, &LISTENER],
        Some(TableKind::Listener) => &[&LISTENER],
        Some(TableKind::Server) => &[&FORWARDER, &OBSERVER],
    };
    if table.is_some() && AGENT.has(key) {
        return Err(format!("{key} is for the whole agent; put it above the first table"));
    }
    roles.iter().find_map(|role| role.flag(key)).ok_or_else(|| {
        if LISTENER.has(key) {
            format!("{key} is for a [[listener]]; move it there, or remove it")
        } else if FORWARDER.has(key) || OBSERVER.has(key) {
            format!("{key} is for a [[server]]; move it there, or remove it")
        } else if FRAMED_SERVER.has(key) || SESSION_CLIENT.has(key) {
            format!("{key} is for framed sessions, and an agent has only streams; remove it")
        } else {
            let known = roles.iter().flat_map(|role| role.settings());
            format!("unknown key {key:?}; the nearest is {:?}", nearest(key, known))
        }
    })
}

/// Checks the value of `entry` with the parser of `flag`. A switch becomes "true" or "false", and a relative path is
/// joined to the file's `folder`, where a command runs too. An error does not repeat the value, which may be a secret.
fn normalize(entry: &mut Entry, flag: &Arg, folder: &Path) -> Result<(), String> {
    let key = &entry.key;
    let takes_list =
        flag.get_value_names().is_some_and(|names| names.iter().any(|it| it.ends_with(",...")));
    if entry.is_list && !takes_list {
        return Err(format!("{key} takes one value, not a list"));
    }
    let alone = Command::new("").arg(flag.clone().required(false));
    let value = BTreeMap::from([(key.clone(), entry.value.clone())]);
    let parsed = Sources::from_keys(&alone, &value, BTreeSet::new())
        .map_err(|error| format!("invalid value for {key}: {}", advice(flag, &error)))?;
    if is_switch(flag) {
        let is_on = parsed.is_on(key);
        entry.value = is_on.to_string();
        entry.is_switched_off = !is_on;
    } else if flag.get_value_hint() == ValueHint::AnyPath && entry.value != "-" {
        entry.value = folder.join(&entry.value).display().to_string();
    } else if key == "check-command" {
        let folder = folder.join(".").display().to_string();
        let folder = shlex::try_quote(&folder).map_err(|error| error.to_string())?;
        entry.value = format!("cd -- {folder} || exit\n{}", entry.value);
    }
    Ok(())
}

fn is_switch(flag: &Arg) -> bool {
    !flag.get_action().takes_values()
}

/// What to write in place of a value that the parser of `flag` has refused with `error`.
fn advice(flag: &Arg, error: &clap::Error) -> String {
    let choices = flag.get_possible_values();
    match error.source() {
        _ if is_switch(flag) => "write true or false".into(),
        _ if !choices.is_empty() => {
            let names = Vec::from_iter(choices.iter().map(|choice| choice.get_name()));
            format!("write one of {}", names.join(", "))
        }
        Some(cause) => cause.to_string(),
        None => "it is empty; fill it in, or remove the key".into(),
    }
}
