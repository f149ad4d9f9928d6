//! Which of the kernel's sockets on a port are a program's load.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, SocketAddr};

use zklb_log::access::Volume;

/// A TCP socket of this machine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Socket {
    pub(crate) local: IpAddr,
    /// `None` for a socket that listens.
    pub(crate) peer: Option<SocketAddr>,
    /// Its cookie and its bytes so far, if those were asked for.
    pub(crate) volume: Option<(u64, Volume)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SocketCount {
    pub(crate) connections: u32,
    /// Tells one set of connections from another of the same size.
    pub(crate) fingerprint: u64,
    pub(crate) is_listening: bool,
}

impl SocketCount {
    /// Counts `sockets` for the program at `ip`, less the health checks from the ports in `probes`. `each` is shown those
    /// that count.
    pub(crate) fn of(
        sockets: &[Socket],
        ip: IpAddr,
        probes: &[Option<u16>],
        mut each: impl FnMut(&Socket),
    ) -> Self {
        let listeners =
            || sockets.iter().filter(|socket| socket.peer.is_none()).map(|socket| socket.local);
        // One program often listens on loopback and beyond it, or on IPv4 and IPv6. A listener on another
        // address of the very same kind is another program.
        let kind = |ip: IpAddr| (ip.is_ipv4(), ip.is_loopback(), ip.is_unspecified());
        let rivals =
            Vec::from_iter(listeners().filter(|other| *other != ip && kind(*other) == kind(ip)));

        let mut count =
            Self { is_listening: listeners().any(|ip| !rivals.contains(&ip)), ..Self::default() };
        for socket @ Socket { local, peer, .. } in sockets {
            let Some(peer) = peer.filter(|_| !rivals.contains(local)) else { continue };
            if !(probes.contains(&Some(peer.port()))
                && (peer.ip() == *local || peer.ip().is_loopback()))
            {
                each(socket);
                count.connections += 1;
                count.fingerprint ^=
                    BuildHasherDefault::<DefaultHasher>::new().hash_one((local, peer));
            }
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(ip: &str, sockets: &[(&str, &str)]) -> u32 {
        let socket = |&(local, peer): &(&str, &str)| Socket {
            local: local.parse().unwrap(),
            peer: peer.parse().ok(),
            volume: None,
        };
        SocketCount::of(
            &Vec::from_iter(sockets.iter().map(socket)),
            ip.parse().unwrap(),
            &[Some(9)],
            |_| {},
        )
        .connections
    }

    #[test]
    fn a_programs_other_addresses_count_and_another_programs_do_not() {
        let listeners = ["10.0.0.5", "10.0.0.6", "127.0.0.1", "::1"].map(|ip| (ip, ""));
        let connections = listeners.map(|(ip, _)| (ip, "10.0.0.9:1"));
        assert_eq!(count("10.0.0.5", &[listeners, connections].concat()), 3);
        assert_eq!(count("10.0.0.5", &[&[("0.0.0.0", "")], &connections[..]].concat()), 4);
    }

    #[test]
    fn a_probe_is_no_load_but_another_machines_client_on_its_port_is() {
        assert_eq!(
            count("10.0.0.5", &[("10.0.0.5", "10.0.0.5:9"), ("127.0.0.2", "127.0.0.1:9")]),
            0
        );
        assert_eq!(count("10.0.0.5", &[("10.0.0.5", "10.0.0.9:9"), ("10.0.0.5", "10.0.0.5:8")]), 2);
    }
}
