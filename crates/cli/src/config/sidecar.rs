//! What the configurations of a listener, a forwarder and an observer have in common.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use zklb_registry::Service;
use zklb_sidecar::agent::RoleSpec;

use super::error::ConfigError;
use super::role::Role;
use super::shared::ProcessConfig;
use super::zookeeper::ZooKeeperConfig;

/// Gives a service the ZooKeeper session that all roles of the process share.
pub(crate) type ShareSession<'a> = &'a dyn Fn(Service) -> Service;

/// A validated configuration of a role that can run alone or in an agent.
pub(crate) trait SidecarConfig {
    fn role(&self) -> &'static Role;

    /// Makes the libraries' builders, for which it reads any TLS files and password.
    fn spec(&self, share: ShareSession<'_>) -> Result<RoleSpec, ConfigError>;

    /// The settings of a process that runs only this role.
    fn process(&self) -> ProcessConfig;

    fn zookeeper(&self) -> &ZooKeeperConfig;

    /// The ports that the role listens on.
    fn ports(&self) -> Vec<Port>;

    /// The cache file that the role writes.
    fn cache_file(&self) -> Option<&Path> {
        None
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Port {
    /// `None` if the address is chosen only when the role starts.
    pub(super) ip: Option<IpAddr>,
    pub(super) number: u16,
}

impl From<SocketAddr> for Port {
    fn from(address: SocketAddr) -> Self {
        Self { ip: Some(address.ip()), number: address.port() }
    }
}
