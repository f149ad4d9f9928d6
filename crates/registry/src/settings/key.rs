//! The name of a live setting, as the document and `zklb config` spell it.

use std::str::FromStr;

use super::error::SettingsError;
use super::live::Settings;
use super::value::BadValue;
use crate::text::excerpt;

/// Where in the document a key makes sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The key is for one server only. Its value is relative, so one value for all servers would only override the
    /// differences in their flags.
    OneServer,
    /// The key is for one server, or for all.
    Servers,
    /// The key is for the whole service only.
    Clients,
}

/// The name of a setting.
#[derive(Clone, Copy, Debug)]
pub struct Key {
    pub(crate) name: &'static str,
    pub(super) about: &'static str,
    pub(crate) scope: Scope,
    pub(crate) read: fn(&mut Settings, &str) -> Result<(), BadValue>,
}

impl Key {
    /// The key as it is written, such as `max-connections`.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// A description of the setting, in one line.
    pub fn about(self) -> &'static str {
        self.about
    }
}

/// Takes `max_connections` and `MAX_CONNECTIONS` too, as records and variables write it.
impl FromStr for Key {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, SettingsError> {
        let name = text.trim().to_lowercase().replace('_', "-");
        let key = Self::ALL.iter().find(|key| key.name == name);
        key.copied().ok_or_else(|| SettingsError::UnknownKey(excerpt(text)))
    }
}
