//! What is wrong with a configuration, and which setting is at fault.

use std::fmt::Display;

use anyhow::anyhow;

use crate::process::exit::BAD_COMMAND_LINE;

/// An error that can be worded for a command line or for the agent's file.
#[derive(Debug)]
pub(crate) struct ConfigError {
    /// The name of the setting to correct, such as `tls-cert`.
    pub(super) setting: String,
    /// Our own words, in which settings are written as flags. They never quote a value.
    problem: String,
    /// A library's words, which may quote a value or a path.
    cause: String,
    /// Whether a command ends with status 2 rather than 1.
    is_usage: bool,
}

impl ConfigError {
    /// A setting has a bad value, or does not go with the others.
    pub(crate) fn usage(setting: &str, problem: impl Into<String>) -> Self {
        Self { is_usage: true, ..Self::unusable(setting, problem) }
    }

    /// What a setting refers to, such as a file, cannot be used.
    pub(super) fn unusable(setting: &str, problem: impl Into<String>) -> Self {
        let problem = problem.into();
        Self { setting: setting.into(), problem, cause: String::new(), is_usage: false }
    }

    /// Appends `cause` to the message.
    pub(super) fn because(self, cause: impl Display) -> Self {
        Self { cause: cause.to_string(), ..self }
    }

    /// The message, with settings written as keys of the agent's file.
    pub(super) fn message_for_file(&self) -> String {
        self.problem.replace("--", "") + &self.cause
    }
}

impl From<ConfigError> for anyhow::Error {
    fn from(error: ConfigError) -> Self {
        let message = anyhow!("{}{}", error.problem, error.cause);
        if error.is_usage { message.context(BAD_COMMAND_LINE) } else { message }
    }
}
