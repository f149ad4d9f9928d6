//! The parsed value of every setting, and where it came from.

use std::collections::{BTreeMap, BTreeSet};

use clap::parser::ValueSource;
use clap::{ArgMatches, Command, FromArgMatches};
use zklb_log::warn;

use super::error::ConfigError;

/// The values of a command line, or of one table of the agent's file, with variables and defaults filled in.
///
/// A setting is *explicit* if it was typed as a flag, or written in the role's own table. A variable, or a key at the
/// top of the file, is meant for many roles. So it yields to an explicit setting, and is ignored where it does not
/// apply.
///
/// In a struct of flags this must be the first field, because the other fields remove their values from the matches.
#[derive(Debug)]
pub(crate) struct Sources {
    values: ArgMatches,
    explicit: BTreeSet<String>,
}

impl Sources {
    /// Parses `keys` as the settings of `command`. A key overrules its setting's variable and default.
    pub(super) fn from_keys(
        command: &Command,
        keys: &BTreeMap<String, String>,
        explicit: BTreeSet<String>,
    ) -> Result<Self, clap::Error> {
        let command = command.clone().mut_args(|flag| {
            match flag.get_long().and_then(|name| keys.get(name)) {
                Some(value) => flag.env(None).default_value(value.clone()),
                None => flag,
            }
        });
        Ok(Self { values: command.try_get_matches_from([""])?, explicit })
    }

    /// Fills a struct of settings, all of which must belong to the command that was parsed.
    pub(super) fn fill<Config: FromArgMatches>(&self) -> Result<Config, ConfigError> {
        Config::from_arg_matches(&self.values)
            .map_err(|error| ConfigError::usage("", "").because(error.kind()))
    }

    pub(crate) fn is_explicit(&self, setting: &str) -> bool {
        self.explicit.contains(setting)
    }

    /// The words that would give the typed flags again, for those settings that are `wanted`.
    pub(crate) fn typed_flags(&self, wanted: impl Fn(&str) -> bool) -> Vec<String> {
        let mut words = Vec::new();
        for setting in self.explicit.iter().filter(|setting| wanted(setting)) {
            let id = setting.replace('-', "_");
            let is_switch = matches!(self.values.try_get_one::<bool>(&id), Ok(Some(_)));
            for value in self.values.get_raw(&id).into_iter().flatten() {
                words.push(format!("--{setting}"));
                words.extend((!is_switch).then(|| value.to_string_lossy().into()));
            }
        }
        words
    }

    /// Whether the setting comes from a flag or a variable, rather than from its default.
    pub(crate) fn is_set(&self, setting: &str) -> bool {
        let source = self.values.value_source(&setting.replace('-', "_"));
        source.is_some_and(|source| source != ValueSource::DefaultValue)
    }

    /// Whether a switch is on, or any other setting has a value.
    pub(super) fn is_on(&self, setting: &str) -> bool {
        let id = setting.replace('-', "_");
        match self.values.try_get_one::<bool>(&id) {
            Ok(switch) => switch == Some(&true),
            Err(_not_a_switch) => self.values.contains_id(&id),
        }
    }

    /// Fails if `condition` holds and one of `settings` is explicit. `problem` continues the setting's name.
    pub(crate) fn refuse_if(
        &self,
        condition: bool,
        settings: &[&str],
        problem: &str,
    ) -> Result<(), ConfigError> {
        match settings.iter().find(|setting| condition && self.is_explicit(setting)) {
            Some(setting) => Err(ConfigError::usage(setting, format!("--{setting} {problem}"))),
            None => Ok(()),
        }
    }

    /// Warns that each explicit one of `settings` has no effect, if `condition` holds. This is for combinations that
    /// are harmless, and that existing scripts and files may have.
    pub(super) fn warn_if(&self, condition: bool, settings: &[&str], reason: &str) {
        for setting in settings.iter().filter(|setting| condition && self.is_explicit(setting)) {
            warn!("--{setting} has no effect {reason}");
        }
    }

    /// Fails if both settings are explicit.
    pub(crate) fn forbid_both(&self, one: &str, other: &str) -> Result<(), ConfigError> {
        self.refuse_if(self.is_explicit(other), &[one], &format!("cannot be used with --{other}"))
    }

    /// Returns which of two settings that exclude each other applies, if either does. An explicit one wins.
    pub(crate) fn either<'a>(
        &self,
        one: &'a str,
        other: &'a str,
    ) -> Result<Option<&'a str>, ConfigError> {
        self.forbid_both(one, other)?;
        let applies = |setting, rival| self.is_on(setting) && !self.is_explicit(rival);
        match (applies(one, other), applies(other, one)) {
            (true, true) => Err(ConfigError::usage(
                one,
                format!("--{one} and --{other} are both set, as by their variables; unset one"),
            )),
            (true, false) => Ok(Some(one)),
            (false, true) => Ok(Some(other)),
            (false, false) => Ok(None),
        }
    }
}

impl FromArgMatches for Sources {
    fn from_arg_matches(values: &ArgMatches) -> Result<Self, clap::Error> {
        let is_typed = |id: &&str| values.value_source(id) == Some(ValueSource::CommandLine);
        let typed = values.ids().map(clap::Id::as_str).filter(is_typed);
        Ok(Self {
            values: values.clone(),
            explicit: typed.map(|id| id.replace('_', "-")).collect(),
        })
    }

    fn update_from_arg_matches(&mut self, values: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(values).map(|sources| *self = sources)
    }
}

/// It adds no flags of its own.
impl clap::Args for Sources {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
