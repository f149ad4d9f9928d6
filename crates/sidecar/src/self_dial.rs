//! Detecting that a sidecar would dial its own port.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use zklb_net::is_local;
use zklb_registry::Address;

use crate::error::Error;

/// Fails if a dial to `target` would reach the socket that listens on `own`. It looks no name up, so of names it
/// recognises only `localhost`.
pub(crate) fn rule_out_loop(own: SocketAddr, target: &Address) -> Result<(), Error> {
    let host = target.host();
    let loopback = (host.is_loopback() || host.is_wildcard()).then_some(Ipv4Addr::LOCALHOST.into());
    let ip = host.ip().filter(|ip| !ip.is_unspecified()).or(loopback);
    let is_covered = |ip: IpAddr| own.ip().is_unspecified() && (own.is_ipv6() || ip.is_ipv4());
    let is_own = |ip| ip == own.ip() || is_covered(ip) && is_local(ip).unwrap_or(false);
    if target.port() == own.port() && ip.is_some_and(is_own) {
        Err(Error::Loop(own))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_is_found_however_the_address_is_spelled() {
        for (own, target, is_loop) in [
            ("127.0.0.1:7000", "127.0.0.1:7000", true),
            ("127.0.0.1:7000", "localhost:7000", true),
            ("127.0.0.1:7000", "0.0.0.0:7000", true),
            ("0.0.0.0:7000", "127.0.0.1:7000", true),
            ("[::]:7000", "127.0.0.2:7000", true),
            ("0.0.0.0:7000", "[::1]:7000", false),
            ("127.0.0.1:7000", "127.0.0.1:7001", false),
            ("127.0.0.1:7000", "127.0.0.2:7000", false),
            ("0.0.0.0:7000", "db:7000", false),
        ] {
            let outcome = rule_out_loop(own.parse().unwrap(), &target.parse().unwrap());
            assert_eq!(outcome.is_err(), is_loop, "{own} to {target}");
        }
    }
}
