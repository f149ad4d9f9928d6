//! The networks whose hosts may connect.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use zklb_log::warn;

/// One or more networks in CIDR notation, such as `10.0.0.0/8,127.0.0.1,fd00::/8`. A lone address is that host alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Networks(Vec<IpNet>);

/// Why a text is not a list of networks.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0:?} is neither an IP address nor a network such as 10.0.0.0/8")]
pub struct NetworksError(String);

impl Networks {
    /// Whether `ip` is in one of the networks.
    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(&ip.to_canonical()))
    }

    /// Whether a server that allows only these networks admits `client`. A refusal is logged as a warning.
    pub fn admits(&self, client: SocketAddr) -> bool {
        let is_allowed = self.contains(client.ip());
        if !is_allowed {
            warn!("refusing {client}: it is not in the allowed networks, {self}");
        }
        is_allowed
    }
}

impl FromStr for Networks {
    type Err = NetworksError;

    fn from_str(text: &str) -> Result<Self, NetworksError> {
        let items = text.split(|it: char| it == ',' || it.is_whitespace());
        let mut networks = Vec::new();
        for item in items.filter(|item| !item.is_empty()) {
            let bare = item.replace(['[', ']'], "");
            if bare.eq_ignore_ascii_case("localhost") {
                let loopback: [IpAddr; 2] =
                    [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
                networks.extend(loopback.map(IpNet::from));
                continue;
            }
            let host = || bare.parse::<IpAddr>().map(|ip| ip.to_canonical().into());
            let network = bare.parse::<IpNet>().or_else(|_| host());
            networks.push(network.map_err(|_| NetworksError(item.chars().take(60).collect()))?);
        }
        if networks.is_empty() { Err(NetworksError(String::new())) } else { Ok(Self(networks)) }
    }
}

impl fmt::Display for Networks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&Vec::from_iter(self.0.iter().map(IpNet::to_string)).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn networks_are_read_as_people_type_them() {
        let networks: Networks = " 10.1.2.3/16, 192.0.2.7 [fd00::]/8,localhost,".parse().unwrap();
        for (ip, is_in) in [
            ("10.1.255.1", true),
            ("::ffff:10.1.0.1", true),
            ("10.2.0.1", false),
            ("192.0.2.7", true),
            ("192.0.2.8", false),
            ("fd12::1", true),
            ("fe80::1", false),
            ("::1", true),
        ] {
            assert_eq!(networks.contains(ip.parse().unwrap()), is_in, "{ip}");
        }
        for text in ["", ",", "10.0.0.0/33", "10.0.0", "10/8", "10.0.0.*", "db.example", "all"] {
            assert!(text.parse::<Networks>().is_err(), "{text}");
        }
    }
}
