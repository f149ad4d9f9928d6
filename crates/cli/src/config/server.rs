//! The roles of `work-server`, which are also those of a `[[server]]` table in the agent's file.

mod forwarder;
mod framed;
mod observer;
mod settings;

pub(crate) use self::forwarder::FORWARDER;
use self::forwarder::ForwarderConfig;
pub(crate) use self::framed::{FRAMED_SERVER, FramedServerConfig};
pub(crate) use self::observer::OBSERVER;
use self::observer::ObserverConfig;
use super::error::ConfigError;
use super::role::Role;
use super::sidecar::SidecarConfig;
use super::sources::Sources;

pub(crate) static SERVER_ROLES: [&Role; 3] = [&FRAMED_SERVER, &FORWARDER, &OBSERVER];

pub(crate) enum ServerConfig {
    Framed(Box<FramedServerConfig>),
    /// A forwarder or an observer.
    Sidecar(Box<dyn SidecarConfig>),
}

impl ServerConfig {
    /// Picks the role that `sources` select, and returns its validated configuration.
    pub(crate) fn read(sources: &Sources) -> Result<Self, ConfigError> {
        match sources.either("forward", "observe")? {
            Some("forward") => {
                FORWARDER.refuse_others(&SERVER_ROLES, sources)?;
                Ok(Self::Sidecar(Box::new(ForwarderConfig::read(sources)?)))
            }
            Some(_) => {
                OBSERVER.refuse_others(&SERVER_ROLES, sources)?;
                Ok(Self::Sidecar(Box::new(ObserverConfig::read(sources)?)))
            }
            None => {
                FRAMED_SERVER.refuse_others(&SERVER_ROLES, sources)?;
                Ok(Self::Framed(Box::new(FramedServerConfig::read(sources)?)))
            }
        }
    }
}
