//! The roles of `client-runner`. The listener is also that of a `[[listener]]` table in the agent's file.

mod listener;
mod sessions;
mod settings;

pub(crate) use self::listener::{LISTENER, ListenerConfig, NOT_INHERITED_BY_LISTENERS};
pub(crate) use self::sessions::{SESSION_CLIENT, SessionClientConfig};
use super::error::ConfigError;
use super::role::Role;
use super::sources::Sources;

pub(crate) static CLIENT_ROLES: [&Role; 2] = [&LISTENER, &SESSION_CLIENT];

pub(crate) enum ClientConfig {
    Listener(Box<ListenerConfig>),
    Sessions(Box<SessionClientConfig>),
}

impl ClientConfig {
    /// Picks the role that `sources` select, and returns its validated configuration.
    pub(crate) fn read(sources: &Sources) -> Result<Self, ConfigError> {
        if sources.either("sessions", "listen")? == Some("listen") {
            LISTENER.refuse_others(&CLIENT_ROLES, sources)?;
            Ok(Self::Listener(Box::new(ListenerConfig::read(sources)?)))
        } else {
            SESSION_CLIENT.refuse_others(&CLIENT_ROLES, sources)?;
            Ok(Self::Sessions(Box::new(SessionClientConfig::read(sources)?)))
        }
    }
}
