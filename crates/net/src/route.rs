//! The addresses by which other machines can reach this one.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::address::{Address, Host};
use crate::local::source_for;
use crate::resolver::resolve;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// The local end of the route to `peers`. IPv4 is preferred, and so is a route that leaves
/// this machine.
pub async fn route_to(peers: &[Address], allow_ipv6: bool) -> Option<IpAddr> {
    let lookups = peers.iter().map(|peer| timeout(LOOKUP_TIMEOUT, resolve(peer)));
    let targets = join_all(lookups).await.into_iter().flatten().flatten();
    (targets.flatten().filter_map(|target| source_for(target).ok()))
        .filter(|ip| allow_ipv6 || ip.is_ipv4())
        .min_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()))
}

/// Where those who know this machine as `host` can dial a socket that is bound to `bound`, if anywhere.
pub fn reachable_at(bound: SocketAddr, host: &Host) -> Option<Address> {
    let ip = bound.ip().to_canonical();
    if ip.is_unspecified() {
        let is_of_another_family = ip.is_ipv4() && host.ip().is_some_and(|ip| ip.is_ipv6());
        (!is_of_another_family).then(|| Address::new(host.clone(), bound.port()))
    } else {
        // On another machine, a loopback address would lead to that machine's own port.
        (!ip.is_loopback() || host.is_loopback()).then(|| bound.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_has_an_address_only_where_others_can_dial_it() {
        for (bound, host, expected) in [
            ("[::]:90", "app-1", Some("app-1:90")),
            ("0.0.0.0:90", "10.0.0.5", Some("10.0.0.5:90")),
            ("0.0.0.0:90", "fd00::5", None),
            ("10.0.1.5:90", "10.0.0.5", Some("10.0.1.5:90")),
            ("127.0.0.1:90", "10.0.0.5", None),
            ("[::1]:90", "localhost", Some("[::1]:90")),
        ] {
            let found = reachable_at(bound.parse().unwrap(), &host.parse().unwrap());
            assert_eq!(found.map(|it| it.to_string()).as_deref(), expected, "{bound} on {host}");
        }
    }
}
