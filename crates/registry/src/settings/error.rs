//! What can be wrong with settings.

use zklb_net::Address;

use crate::settings::Key;
use crate::settings::value::BadValue;

/// Why settings are not valid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SettingsError {
    /// They are not JSON of the right shape and size.
    #[error("{0}")]
    Malformed(String),
    /// No setting has this name.
    #[error("there is no setting {0:?}, only {known}", known = known_keys())]
    UnknownKey(String),
    /// A key that is for one server is set for the service, or the reverse.
    #[error("{key} is set {}", if *.for_one_server { "for one server only" } else { "for the whole service only" })]
    #[non_exhaustive]
    Misplaced {
        /// The key.
        key: &'static str,
        /// Whether it belongs to one server.
        for_one_server: bool,
    },
    /// A value is not of its key's kind.
    #[error("{key} cannot be {value:?}: {cause}")]
    #[non_exhaustive]
    Value {
        /// The key.
        key: &'static str,
        /// The value.
        value: String,
        /// What to write instead.
        cause: BadValue,
    },
    /// The fault is among one server's own settings.
    #[error("for the server {0}, {1}")]
    OfServer(Address, Box<Self>),
}

fn known_keys() -> String {
    Vec::from_iter(Key::ALL.iter().map(|key| key.name)).join(", ")
}
