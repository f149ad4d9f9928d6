//! This machine's own addresses, and those by which others can reach it. Routes are found by connecting a UDP socket,
//! which makes the kernel choose one and sends nothing.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::address::{Address, Host};
use crate::resolver::resolve;

const ANY_PORT: u16 = 9;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// The wildcard that listens on both families, or on IPv4 where the machine has no IPv6.
pub fn every_address() -> IpAddr {
    match UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)) {
        Ok(_) => Ipv6Addr::UNSPECIFIED.into(),
        Err(_) => Ipv4Addr::UNSPECIFIED.into(),
    }
}

/// Turns an IPv4-mapped address into plain IPv4. A socket that listens on both families shows IPv4 peers as
/// `::ffff:a.b.c.d`.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(ip) => (ip, address.port()).into(),
        IpAddr::V6(_) => address,
    }
}

/// The local end of the route to `target`.
pub fn source_for(target: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr = match target {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(target)?;
    Ok(socket.local_addr()?.ip())
}

/// Whether a dial to `ip` stays on this machine. Binding to it is no proof, since with `ip_nonlocal_bind` any address
/// can be bound.
pub fn is_local(ip: IpAddr) -> io::Result<bool> {
    use ErrorKind::{AddrNotAvailable, HostUnreachable, InvalidInput, NetworkUnreachable};
    let found = UdpSocket::bind((ip, 0)).and_then(|socket| match ip {
        // With IPv4, connecting from a foreign address fails. With IPv6 it does not, but a local target is chosen as
        // its own source.
        IpAddr::V6(_) if !ip.is_unspecified() => Ok(source_for((ip, ANY_PORT).into())? == ip),
        _ => socket.connect((ip, ANY_PORT)).map(|()| true),
    });
    found.or_else(|error| match error.kind() {
        AddrNotAvailable | HostUnreachable | InvalidInput | NetworkUnreachable => Ok(false),
        _ => Err(error),
    })
}

/// The local end of the route to `peers`. IPv4 is preferred, and so is a route that leaves
/// this machine.
pub async fn route_to(peers: &[Address], allow_ipv6: bool) -> Option<IpAddr> {
    let lookups = peers.iter().map(|peer| timeout(LOOKUP_TIMEOUT, resolve(peer)));
    let targets = join_all(lookups).await.into_iter().flatten().flatten();
    (targets.flatten().filter_map(|target| source_for(target).ok()))
        .filter(|ip| allow_ipv6 || ip.is_ipv4())
        .min_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()))
}

/// The address at which others, who know this machine as `host`, can dial a socket that is bound to `bound`. It is
/// `None` if they cannot.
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
