//! Finding roles that are each valid, but cannot run in one agent.

use std::net::{IpAddr, SocketAddr};

use zklb_sidecar::agent::{RoleSpec, Sidecar};

use crate::config::sidecar::{Port, SidecarConfig};

/// A role, and the line at which its table begins.
pub(super) struct ConfiguredRole {
    pub(super) config: Box<dyn SidecarConfig>,
    pub(super) spec: RoleSpec,
    pub(super) line: usize,
}

impl ConfiguredRole {
    /// Why this role cannot run beside the `earlier` ones and the `admin` port, if it cannot.
    pub(super) fn clash(&self, earlier: &[Self], admin: Option<SocketAddr>) -> Option<String> {
        let name = self.spec.name();
        let ports = self.config.ports();
        let uses = |port: Port| ports.iter().any(|own| overlap(*own, port));
        if admin.is_some_and(|admin| uses(admin.into())) {
            return Some(format!("{name} clashes with the admin port; give one another port"));
        }
        if matches!(ports[..], [own, agent_check] if overlap(own, agent_check)) {
            return Some(format!("{name} clashes with its own agent-check; give one another port"));
        }
        earlier.iter().find_map(|other| {
            let line = other.line;
            if matches!(self.spec.sidecar, Sidecar::Observer { .. }) && other.spec.name() == name {
                Some(format!("{name} clashes with the one at line {line}; remove one"))
            } else if other.config.ports().into_iter().any(uses) {
                Some(format!("{name} clashes with the one at line {line}; give one another port"))
            } else if self.overwrites_cache_of(other) {
                Some(format!(
                    "the listener at line {line} has this cache-file for another service; give each its own"
                ))
            } else {
                None
            }
        })
    }

    /// A cache file holds the servers of one service.
    fn overwrites_cache_of(&self, other: &Self) -> bool {
        let file = self.config.cache_file();
        file.is_some()
            && file == other.config.cache_file()
            && self.spec.service != other.spec.service
    }
}

/// Whether binding both ports is sure to fail.
fn overlap(one: Port, other: Port) -> bool {
    let covers = |wide: Option<IpAddr>, narrow: Option<IpAddr>| {
        wide.is_some_and(|it| {
            it.is_unspecified() && (it.is_ipv6() || narrow.is_none_or(|it| it.is_ipv4()))
        })
    };
    one.number != 0
        && one.number == other.number
        && (one.ip == other.ip || covers(one.ip, other.ip) || covers(other.ip, one.ip))
}
