//! Keeping a remote peer from passing its client off as a local one.

use std::net::SocketAddr;

use zklb_net::canonical;
use zklb_wire::Origin;

/// Corrects an `origin` that is named on a connection from `source` to `destination`.
///
/// A loopback address has a meaning only on its own host, and programs trust it. So unless the connection itself is on
/// loopback, its own addresses replace any loopback or wildcard address in `origin`.
pub fn origin_across(origin: Origin, source: SocketAddr, destination: SocketAddr) -> Origin {
    if means_this_host(source) {
        return origin;
    }
    let choose = |named, real| if means_this_host(named) { canonical(real) } else { named };
    Origin {
        source: choose(origin.source, source),
        destination: choose(origin.destination, destination),
        ..origin
    }
}

fn means_this_host(address: SocketAddr) -> bool {
    let ip = address.ip().to_canonical();
    ip.is_loopback() || ip.is_unspecified()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_peer_on_loopback_can_name_a_client_on_loopback() {
        for (named, peer, told) in [
            ("127.0.0.1:1", "10.0.0.6:2", "10.0.0.6:2"),
            ("127.9.9.9:1", "[::ffff:10.0.0.6]:2", "10.0.0.6:2"),
            ("[::1]:1", "10.0.0.6:2", "10.0.0.6:2"),
            ("[::ffff:127.0.0.1]:1", "10.0.0.6:2", "10.0.0.6:2"),
            ("0.0.0.0:1", "10.0.0.6:2", "10.0.0.6:2"),
            ("192.0.2.7:1", "10.0.0.6:2", "192.0.2.7:1"),
            ("127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:1"),
        ] {
            let [named, peer, told] = [named, peer, told].map(|it| it.parse().unwrap());
            let origin = Origin { source: named, destination: named, bound: true };
            let expected = Origin { source: told, destination: told, bound: true };
            assert_eq!(origin_across(origin, peer, peer), expected);
        }
    }
}
