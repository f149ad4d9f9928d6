//! This machine's own addresses. Connecting a UDP socket makes the kernel choose a route, and sends nothing.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

const ANY_PORT: u16 = 9;

/// The wildcard that listens on both families, or on IPv4 where the machine has no IPv6.
pub fn every_address() -> IpAddr {
    match UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)) {
        Ok(_) => Ipv6Addr::UNSPECIFIED.into(),
        Err(_) => Ipv4Addr::UNSPECIFIED.into(),
    }
}

/// `address` in its own family. A socket that listens on both shows IPv4 as `::ffff:a.b.c.d`.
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

/// Whether a dial to `ip` stays on this machine. That it can be bound proves nothing: with `ip_nonlocal_bind`
/// any address can.
pub fn is_local(ip: IpAddr) -> io::Result<bool> {
    use ErrorKind::{AddrNotAvailable, HostUnreachable, InvalidInput, NetworkUnreachable};
    let found = UdpSocket::bind((ip, 0)).and_then(|socket| match ip {
        // IPv4 routes from no foreign address. IPv6 does, but it prefers a local target as its own source.
        IpAddr::V6(_) if !ip.is_unspecified() => Ok(source_for((ip, ANY_PORT).into())? == ip),
        _ => socket.connect((ip, ANY_PORT)).map(|()| true),
    });
    found.or_else(|error| match error.kind() {
        AddrNotAvailable | HostUnreachable | InvalidInput | NetworkUnreachable => Ok(false),
        _ => Err(error),
    })
}
