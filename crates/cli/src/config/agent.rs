//! The agent's file as configurations: one for the process, and one for each table.
//!
//! A table fills the same structs as the flags of `client-runner --listen` or `work-server`. Its own keys are explicit,
//! as flags are. The keys at the top of the file act as variables do, and take precedence over them.

mod clashes;
mod file;
mod keys;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use clap::Command;
use zklb_log::warn;
use zklb_sidecar::agent::RoleSpec;

use self::clashes::ConfiguredRole;
use self::file::{Entry, File, Table, TableKind};
pub(crate) use self::keys::AGENT;
use super::client::{CLIENT_ROLES, ClientConfig, NOT_INHERITED_BY_LISTENERS};
use super::error::ConfigError;
use super::role::{Role, WithRoles};
use super::server::{SERVER_ROLES, ServerConfig};
use super::shared::{Logging, ProcessConfig};
use super::sidecar::{ShareSession, SidecarConfig};
use super::sources::Sources;
use super::{command_line, variables};

/// A file in which every key is known, is in the right place, and has a valid value.
pub(crate) struct AgentConfig {
    file: File,
    pub(crate) process: ProcessConfig,
    pub(crate) logging: Logging,
}

impl AgentConfig {
    pub(crate) fn read(path: &Path) -> anyhow::Result<Self> {
        Self::new(File::read(path)?)
    }

    fn new(mut file: File) -> anyhow::Result<Self> {
        keys::check(&mut file)?;
        if file.tables.is_empty() {
            return Err(file.error(1, "there is no [[listener]] and no [[server]]; add one"));
        }
        let sources = parse(&definitions(&[&AGENT]), &values(&file.top), BTreeSet::new());
        let filled = sources.and_then(|sources| Ok((sources.fill()?, sources.fill()?)));
        let (process, logging) = filled.map_err(|error| file.error(1, error.message_for_file()))?;
        Ok(Self { file, process, logging })
    }

    /// The keys that differ from those of `running`, and that an agent cannot change without a new process.
    pub(crate) fn changes_that_need_an_upgrade(&self, running: &Self) -> Vec<&'static str> {
        let new = values(&self.file.top);
        let old = values(&running.file.top);
        let fixed = AGENT.settings().filter(|key| !["log", "log-format"].contains(key));
        let mut changed = Vec::from_iter(fixed.filter(|key| new.get(*key) != old.get(*key)));
        changed.sort_unstable();
        changed
    }

    /// Validates each table as a whole, reads its TLS files, and checks that the roles can run side by side.
    pub(crate) fn roles(&self, share: ShareSession<'_>) -> anyhow::Result<Vec<RoleSpec>> {
        let listener = definitions(&CLIENT_ROLES);
        let server = definitions(&SERVER_ROLES);
        let mut roles = Vec::new();
        for table in &self.file.tables {
            let definitions = if table.kind == TableKind::Listener { &listener } else { &server };
            let role = self.role(table, definitions, share).map_err(|error| {
                let entry = self.entries(table).rfind(|entry| entry.key == error.setting);
                self.file.error(entry.map_or(table.line, |it| it.line), error.message_for_file())
            })?;
            if let Some(problem) = role.clash(&roles, self.process.admin.admin) {
                return Err(self.file.error(table.line, problem));
            }
            roles.push(role);
        }
        self.warn_of_protocol_at_the_top();
        Ok(roles.into_iter().map(|role| role.spec).collect())
    }

    fn role(
        &self,
        table: &Table,
        definitions: &Command,
        share: ShareSession<'_>,
    ) -> Result<ConfiguredRole, ConfigError> {
        let mut values = values(self.entries(table));
        // A switch that is off has no flag to match, so it conflicts with nothing.
        let explicit = table.entries.iter().filter(|entry| !entry.is_switched_off);
        let sources = parse(definitions, &values, explicit.map(|it| it.key.clone()).collect())?;
        let config = read_sidecar(table.kind, &sources)?;
        let mut spec = config.spec(share)?;
        values.retain(|key, _| config.role().has(key));
        spec.fingerprint = values;
        Ok(ConfiguredRole { config, spec, line: table.line })
    }

    /// The entries that apply to `table`. Its own come last, and overrule those from the top.
    fn entries<'a>(&'a self, table: &'a Table) -> impl DoubleEndedIterator<Item = &'a Entry> {
        let is_inherited = |entry: &&Entry| {
            table.kind == TableKind::Server || !NOT_INHERITED_BY_LISTENERS.contains(&&*entry.key)
        };
        self.file.top.iter().filter(is_inherited).chain(&table.entries)
    }

    /// With no forwarder in the file, a `protocol` at the top was probably meant for the listeners as well.
    fn warn_of_protocol_at_the_top(&self) {
        let Some(entry) = self.file.top.iter().find(|entry| entry.key == "protocol") else {
            return;
        };
        let any_table = |kind, key: &str| {
            let mut tables = self.file.tables.iter().filter(|table| table.kind == kind);
            tables.any(|table| self.entries(table).any(|entry| entry.key == key))
        };
        if any_table(TableKind::Listener, "listen")
            && !any_table(TableKind::Listener, "protocol")
            && !any_table(TableKind::Server, "forward")
        {
            let problem = "protocol at the top applies only to servers; put it in each [[listener]] that should follow it";
            warn!("{}", self.file.error(entry.line, problem));
        }
    }
}

fn read_sidecar(kind: TableKind, sources: &Sources) -> Result<Box<dyn SidecarConfig>, ConfigError> {
    match kind {
        TableKind::Listener => match ClientConfig::read(sources)? {
            ClientConfig::Listener(config) => Ok(config),
            ClientConfig::Sessions(_) => {
                Err(ConfigError::usage("listen", "a listener needs --listen"))
            }
        },
        TableKind::Server => match ServerConfig::read(sources)? {
            ServerConfig::Sidecar(config) => Ok(config),
            ServerConfig::Framed(_) => {
                Err(ConfigError::usage("forward", "a server needs --forward or --observe"))
            }
        },
    }
}

/// The settings of `roles`, each with the variable that applies in this environment.
fn definitions(roles: &[&Role]) -> Command {
    variables::resolve(Command::new("").with_roles(roles))
}

/// The values of `entries` by key. A later entry replaces an earlier one.
fn values<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> BTreeMap<String, String> {
    entries.into_iter().map(|entry| (entry.key.clone(), entry.value.clone())).collect()
}

/// The file's values have been checked already, so this fails only for a bad variable.
fn parse(
    definitions: &Command,
    values: &BTreeMap<String, String>,
    explicit: BTreeSet<String>,
) -> Result<Sources, ConfigError> {
    Sources::from_keys(definitions, values, explicit).map_err(|error| {
        let variable = variables::variable_of(definitions.get_arguments(), &error);
        ConfigError::usage("", "").because(command_line::describe(&error, variable))
    })
}

#[cfg(test)]
mod tests;
