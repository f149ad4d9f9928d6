//! The roles that a command can play, and what follows from which settings each role has.

use std::sync::LazyLock;

use clap::{Arg, Args, Command};

use super::error::ConfigError;
use super::sources::Sources;

/// Describes a role's configuration struct, for code that treats all roles alike.
pub(crate) struct Role {
    pub(crate) name: &'static str,
    /// The setting that selects this role. A command's default role has none.
    pub(super) selector: Option<Selector>,
    /// Always [`flags_of`] the role's struct.
    pub(crate) flags: LazyLock<Vec<Arg>>,
}

#[derive(Clone, Copy)]
pub(super) struct Selector {
    pub(super) setting: &'static str,
    /// Why the role lacks the settings of the command's other roles, such as "is off the data path".
    pub(super) limitation: &'static str,
}

/// The definitions of all the settings in `Config`.
pub(super) fn flags_of<Config: Args>() -> Vec<Arg> {
    Config::augment_args(Command::new("")).get_arguments().cloned().collect()
}

impl Role {
    pub(super) fn flag(&self, setting: &str) -> Option<&Arg> {
        self.flags.iter().find(|flag| flag.get_long() == Some(setting))
    }

    pub(crate) fn has(&self, setting: &str) -> bool {
        self.flag(setting).is_some()
    }

    pub(super) fn settings(&self) -> impl Iterator<Item = &str> {
        self.flags.iter().filter_map(Arg::get_long)
    }

    /// Fails if an explicit setting belongs only to others of the command's `roles`.
    pub(super) fn refuse_others(
        &self,
        roles: &[&Role],
        sources: &Sources,
    ) -> Result<(), ConfigError> {
        let mut settings = roles.iter().flat_map(|role| role.settings());
        let Some(setting) = settings.find(|it| sources.is_explicit(it) && !self.has(it)) else {
            return Ok(());
        };
        let owners = roles.iter().filter(|role| role.has(setting));
        let problem = match self.selector {
            Some(Selector { setting: selector, limitation }) => {
                let owners = Vec::from_iter(owners.map(|role| role.name)).join(" or ");
                format!(
                    "cannot be used with --{selector}, which {limitation}; it is for the {owners}"
                )
            }
            None => {
                let selectors = owners.filter_map(|role| role.selector).map(|it| it.setting);
                format!("needs --{}", Vec::from_iter(selectors).join(" or --"))
            }
        };
        Err(ConfigError::usage(setting, format!("--{setting} {problem}")))
    }
}

/// Lets `#[command(with_roles = &ROLES)]` declare the flags of a command that has several roles.
pub(crate) trait WithRoles {
    /// Adds each flag of `roles` once, under a heading that names the roles that have it. The flags of a single role
    /// come first, and those of every role last.
    fn with_roles(self, roles: &[&Role]) -> Self;
}

impl WithRoles for Command {
    fn with_roles(self, roles: &[&Role]) -> Self {
        let mut flags = Vec::<(&Arg, Vec<usize>)>::new();
        for (index, role) in roles.iter().enumerate() {
            for flag in role.flags.iter() {
                match flags.iter_mut().find(|(known, _)| known.get_id() == flag.get_id()) {
                    Some((_, owners)) => owners.push(index),
                    None => flags.push((flag, vec![index])),
                }
            }
        }
        flags.sort_by_key(|(_, owners)| (owners.len(), owners.clone()));
        self.args(flags.into_iter().enumerate().map(|(position, (flag, owners))| {
            let owners = match owners.len() == roles.len() {
                true => "every role".into(),
                false => Vec::from_iter(owners.iter().map(|index| roles[*index].name)).join(", "),
            };
            let heading = format!("{} ({owners})", flag.get_help_heading().unwrap_or("Options"));
            // A selector is required by its own role, but not by the command.
            flag.clone().required(false).help_heading(heading).display_order(position)
        }))
    }
}
