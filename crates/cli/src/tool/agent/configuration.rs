//! What the agent's file means. Each table is read as the command line of `client-runner` or `work-server`, and the
//! keys at the top stand in for variables: they apply where they can, and clash with nothing.

use std::collections::BTreeSet;
use std::path::{self, Path};

use clap::{Arg, ArgAction, Args, Command, CommandFactory, FromArgMatches};
use tracing::level_filters::LevelFilter;
use zklb_registry::Service;
use zklb_sidecar::agent::{AgentSettings, RoleSpec};

use super::clashes::clash;
use super::file::{Entry, File, Table};
use crate::flags::access_log::AccessLogFlags;
use crate::flags::admin::AdminFlags;
use crate::flags::control::ControlFlags;
use crate::flags::relay::RelayFlags;
use crate::flags::zookeeper::ZooKeeperFlags;
use crate::process::command_line::{CommandLine, in_one_line};
use crate::process::launch::cause;
use crate::process::log::Format;
use crate::process::variables;
use crate::{runner, work_server};

const LISTENER: &str = "listener";
const SERVER: &str = "server";
/// The keys whose flags take several values, with commas between them.
const LISTS: [&str; 4] = ["zk", "zk-acl", "servers", "allow"];

/// The flags that an agent has once. `--keepalive` is among them only because it comes with `--threads`.
#[derive(Debug, clap::Args)]
struct ProcessFlags {
    #[command(flatten)]
    access_log: AccessLogFlags,
    #[command(flatten)]
    admin: AdminFlags,
    #[command(flatten)]
    control: ControlFlags,
    #[command(flatten)]
    relay: RelayFlags,
    #[command(flatten)]
    zookeeper: ZooKeeperFlags,
}

pub(super) struct Configuration {
    file: File,
    process: CommandLine<ProcessFlags>,
}

/// The command lines that keys are flags of.
struct Interfaces {
    process: Command,
    listener: Command,
    server: Command,
}

impl Interfaces {
    fn new() -> Self {
        Self {
            process: variables::choose(CommandLine::<ProcessFlags>::command()),
            listener: variables::choose(
                runner::Flags::augment_args(Command::new(LISTENER)).name(LISTENER),
            ),
            server: variables::choose(
                work_server::Flags::augment_args(Command::new(SERVER)).name(SERVER),
            ),
        }
    }

    fn all(&self) -> [&Command; 3] {
        [&self.process, &self.listener, &self.server]
    }

    fn of(&self, table: &Table) -> Option<&Command> {
        [(LISTENER, &self.listener), (SERVER, &self.server)]
            .into_iter()
            .find(|it| it.0 == table.name)
            .map(|it| it.1)
    }

    fn is_of_process(&self, key: &str) -> bool {
        key != "keepalive" && flag(&self.process, key).is_some()
    }

    /// Where `key` belongs, if that is not in a table for `command`.
    fn other_place(&self, key: &str, command: &Command) -> Option<String> {
        if self.is_of_process(key) {
            return Some("the whole agent; put it above the first table".into());
        }
        let home = [command, &self.listener, &self.server]
            .into_iter()
            .find(|it| flag(it, key).is_some())?;
        (home.get_name() != command.get_name()).then(|| format!("a [[{}]]", home.get_name()))
    }

    /// `text` with each flag called by its key.
    fn without_dashes(&self, text: &str) -> String {
        // What is in double quotes is the user's own text.
        let undash = |(index, part): (usize, &str)| match index % 2 {
            0 => keys(&self.all())
                .fold(part.into(), |it: String, key| it.replace(&format!("--{key}"), key)),
            _ => part.into(),
        };
        Vec::from_iter(text.split('"').enumerate().map(undash)).join("\"")
    }
}

impl Configuration {
    /// Checks each key and its value. Whether they go together shows in [`Self::roles`].
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        Self::new(File::read(path)?)
    }

    fn new(mut file: File) -> anyhow::Result<Self> {
        let interfaces = Interfaces::new();
        let folder = path::absolute(&file.path)?.parent().map(Path::to_owned).unwrap_or_default();
        let vet = |entry: &mut Entry, commands: &[&Command]| {
            vet(entry, commands, &folder)
                .map_err(|problem| (entry.line, interfaces.without_dashes(&problem)))
        };
        let mut vet_all = || {
            file.top.iter_mut().try_for_each(|entry| vet(entry, &interfaces.all()))?;
            for table in &mut file.tables {
                let Some(command) = interfaces.of(table) else {
                    let name = &table.name;
                    let likely = nearest(&table.name, [LISTENER, SERVER].into_iter());
                    return Err((
                        table.line,
                        format!("unknown table {name:?}; the nearest is [[{likely}]]"),
                    ));
                };
                for entry in &mut table.entries {
                    if let Some(place) = interfaces.other_place(&entry.key, command) {
                        return Err((entry.line, format!("{} is for {place}", entry.key)));
                    }
                    vet(entry, &[command])?;
                }
            }
            Ok(())
        };
        vet_all().map_err(|(line, problem)| file.error(line, problem))?;
        if file.tables.is_empty() {
            return Err(file.error(1, "there is no [[listener]] and no [[server]]"));
        }
        let process = parse(&interfaces.process, &file.top, &[])
            .map_err(|error| file.error(1, cause(&error)))?;
        Ok(Self { file, process })
    }

    pub(super) fn process(&self) -> AgentSettings {
        let ProcessFlags { admin, control, relay, .. } = &self.process.flags;
        let threads = relay.threads;
        let control = control.control.clone();
        let admin = admin.admin;
        AgentSettings { threads, control, admin, ..AgentSettings::default() }
    }

    pub(super) fn access_log(&self) -> &AccessLogFlags {
        &self.process.flags.access_log
    }

    pub(super) fn log(&self) -> (LevelFilter, Format) {
        (self.process.log, self.process.log_format)
    }

    /// The keys that differ from those of `old`, and that a running agent cannot change.
    pub(super) fn needs_new_process(&self, old: &Self) -> Vec<String> {
        let interfaces = Interfaces::new();
        let [new, old] = [self, old].map(|it| {
            let fixed = it
                .file
                .top
                .iter()
                .filter(|it| interfaces.is_of_process(&it.key) && !it.key.starts_with("log"));
            BTreeSet::from_iter(fixed.map(|entry| (&entry.key, &entry.value)))
        });
        Vec::from_iter(BTreeSet::from_iter(
            new.symmetric_difference(&old).map(|(key, _)| key.to_string()),
        ))
    }

    /// Loads their TLS files too. `join` gives a service its session.
    pub(super) fn roles(&self, join: impl Fn(Service) -> Service) -> anyhow::Result<Vec<RoleSpec>> {
        let interfaces = Interfaces::new();
        let File { top, tables, .. } = &self.file;
        let mut roles = Vec::<RoleSpec>::new();
        for (table, command) in tables.iter().filter_map(|it| Some((it, interfaces.of(it)?))) {
            let role = match table.name.as_str() {
                LISTENER => parse(command, top, &table.entries)
                    .and_then(|it: runner::Flags| it.sidecar(&join)),
                _ => parse(command, top, &table.entries)
                    .and_then(|it: work_server::Flags| it.sidecar(&join)),
            };
            let mut role = role.map_err(|error| {
                let problem = cause(&error);
                let line = culprit(&problem, table.entries.iter().chain(top))
                    .map_or(table.line, |it| it.line);
                self.file.error(line, interfaces.without_dashes(&problem))
            })?;
            let in_force =
                top.iter().filter(|it| flag(command, &it.key).is_some()).chain(&table.entries);
            role.fingerprint =
                in_force.map(|entry| (entry.key.clone(), entry.value.clone())).collect();
            let others = Vec::from_iter(roles.iter().zip(tables.iter().map(|it| it.line)));
            if let Some(problem) = clash(&role, &others, self.process().admin) {
                return Err(self.file.error(table.line, problem));
            }
            roles.push(role);
        }
        Ok(roles)
    }
}

/// Whether the flag `key` means something to a listener, a forwarder or an observer.
fn is_of_sidecars(key: &str) -> bool {
    !runner::is_of_sessions(key) && !work_server::OF_FRAMES.contains(&key)
}

fn flag<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| flag.get_long() == Some(key))
}

fn keys<'a>(commands: &[&'a Command]) -> impl Iterator<Item = &'a str> {
    commands.iter().flat_map(|command| command.get_arguments()).filter_map(Arg::get_long)
}

fn nearest<'a>(wrong: &str, known: impl Iterator<Item = &'a str>) -> &'a str {
    let wrong = wrong.trim_start_matches('-').to_lowercase();
    let likeness = |it: &str| strsim::jaro_winkler(&wrong, it);
    known.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

fn is_switch(flag: &Arg) -> bool {
    !flag.get_action().takes_values()
}

/// Checks one key by itself. A switch is left as "true" or "false", and a path is taken from the file's `folder`.
fn vet(
    Entry { key, value, is_list, .. }: &mut Entry,
    commands: &[&Command],
    folder: &Path,
) -> Result<(), String> {
    let Some(flag) = commands.iter().find_map(|command| flag(command, key)) else {
        return Err(format!(
            "unknown key {key:?}; the nearest is {:?}",
            nearest(key, keys(commands).filter(|it| is_of_sidecars(it)))
        ));
    };
    if !is_of_sidecars(key) {
        return Err(format!("{key} is for framed sessions, and an agent has only streams"));
    }
    if *is_list && !LISTS.contains(&key.as_str()) {
        return Err(format!("{key} takes one value, not a list"));
    }
    let alone = flag.clone().env(None).action(ArgAction::Set).num_args(1).global(false);
    let found = Command::new("").arg(alone).try_get_matches_from(["", &format!("--{key}={value}")]);
    let found = found.map_err(|error| in_one_line(&error))?;
    if is_switch(flag) {
        *value = found.get_flag(flag.get_id().as_str()).to_string();
    } else if value != "-"
        && flag
            .get_value_names()
            .is_some_and(|names| names == ["FILE"] || names == ["PATH"] && key == "control")
    {
        *value = folder.join(&value).display().to_string();
    }
    Ok(())
}

fn parse<Flags: FromArgMatches>(
    command: &Command,
    top: &[Entry],
    own: &[Entry],
) -> anyhow::Result<Flags> {
    // A switch cannot be typed as off.
    let (off, typed): (Vec<_>, Vec<_>) = (own.iter()).partition(|entry| {
        entry.value == "false" && flag(command, &entry.key).is_some_and(is_switch)
    });
    let line = typed.into_iter().map(|Entry { key, value, .. }| {
        match flag(command, key).is_some_and(is_switch) {
            true => format!("--{key}"),
            false => format!("--{key}={value}"),
        }
    });
    let command = command.clone().no_binary_name(true).mut_args(|flag| {
        match off.iter().copied().chain(top).find(|entry| flag.get_long() == Some(&entry.key)) {
            Some(entry) => flag.env(None).default_value(entry.value.clone()),
            None => flag,
        }
    });
    let flags =
        command.try_get_matches_from(line).and_then(|found| Flags::from_arg_matches(&found));
    flags.map_err(|error| anyhow::Error::msg(in_one_line(&error)))
}

/// The entry that `problem` names first, by its flag or by its file.
fn culprit<'a>(problem: &str, entries: impl Iterator<Item = &'a Entry>) -> Option<&'a Entry> {
    let words = Vec::from_iter(problem.split([' ', ',', ';', ':', '"', '\'']));
    let named = |entry: &&Entry| {
        let is_named = |word: &&str| {
            word.strip_prefix("--") == Some(&entry.key)
                || word.starts_with('/') && *word == entry.value
        };
        words.iter().position(is_named)
    };
    entries.filter(|entry| named(entry).is_some()).min_by_key(named)
}

#[cfg(test)]
mod tests;
