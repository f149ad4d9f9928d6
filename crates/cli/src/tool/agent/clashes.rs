//! Roles that cannot run side by side.

use std::net::{IpAddr, SocketAddr};

use zklb_sidecar::agent::{RoleSpec, Sidecar};

type Port = (Option<IpAddr>, u16);

/// Why `role` cannot join `others`, each of which comes with its line, and the `admin` port.
pub(super) fn clash(
    role: &RoleSpec,
    others: &[(&RoleSpec, usize)],
    admin: Option<SocketAddr>,
) -> Option<String> {
    let name = role.name();
    let ports = role.ports();
    let shares_port = |theirs: Port| ports.iter().any(|ours| overlap(*ours, theirs));
    if admin.is_some_and(|admin| shares_port((Some(admin.ip()), admin.port()))) {
        return Some(format!("{name} clashes with the admin port"));
    }
    if matches!(ports[..], [entrance, checks] if overlap(entrance, checks)) {
        return Some(format!("{name} clashes with its own agent-check"));
    }
    others.iter().find_map(|(other, line)| {
        let is_twin = matches!(role.sidecar, Sidecar::Observer { .. }) && other.name() == name;
        if is_twin || other.ports().into_iter().any(shares_port) {
            Some(format!("{name} clashes with the one at line {line}"))
        } else {
            overwrites_cache(role, other).then(|| {
                format!("the listener at line {line} has this cache-file for another service")
            })
        }
    })
}

/// Whether the two are sure to be one port.
fn overlap((ip, port): Port, (other_ip, other_port): Port) -> bool {
    let covers = |wide: Option<IpAddr>, narrow: Option<IpAddr>| {
        wide.is_some_and(|it| {
            it.is_unspecified() && (it.is_ipv6() || narrow.is_none_or(|it| it.is_ipv4()))
        })
    };
    port != 0
        && port == other_port
        && (ip == other_ip || covers(ip, other_ip) || covers(other_ip, ip))
}

/// A cache file holds one service.
fn overwrites_cache(one: &RoleSpec, other: &RoleSpec) -> bool {
    let [file, others] =
        [one, other].map(|it| it.fingerprint.get("cache-file").filter(|_| !it.service.is_empty()));
    file.is_some() && file == others && one.service != other.service
}
