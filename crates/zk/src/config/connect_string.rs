//! Connect strings as people type them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::config::address::{Address, address_list};
use crate::config::parse_error::ParseError;
use crate::config::path::{NodePath, is_padding};

const DEFAULT_PORT: u16 = 2181;

/// The nodes of an ensemble and an optional chroot: `zk1:2181,zk2:2181/prod`.
///
/// Spaces, a trailing comma or slash, a missing port and a `zk://` prefix are all accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConnectString {
    nodes: Vec<Address>,
    chroot: NodePath,
}

impl ConnectString {
    /// The nodes. There is at least one.
    pub fn nodes(&self) -> &[Address] {
        &self.nodes
    }

    pub(crate) fn chroot(&self) -> &NodePath {
        &self.chroot
    }

    /// The nodes, spelled for `zookeeper_client`.
    ///
    /// When connecting fails at once (no route, no descriptors), its reconnect loop never looks at
    /// its deadline, and in the end spins without yielding. A host that goes through the resolver
    /// always yields first, so IP addresses are written in forms that only the resolver reads.
    pub(crate) fn for_client(&self) -> String {
        let spell = |node: &Address| match node.host().ip() {
            Some(IpAddr::V4(ip)) => format!("{}:{}", ip.to_bits(), node.port()),
            Some(IpAddr::V6(ip)) => format!("[{ip}%0]:{}", node.port()),
            None => node.to_string(),
        };
        self.nodes.iter().map(spell).collect::<Vec<_>>().join(",")
    }

    /// The same under TLS, where a host is also the name to verify and so must keep its spelling. What yields
    /// is then one more host, which the resolver refuses without asking anyone.
    #[cfg(feature = "tls")]
    pub(crate) fn for_tls_client(&self) -> String {
        let has_name = self.nodes.iter().any(|node| node.host().ip().is_none());
        let nodes = self.nodes.iter().map(Address::to_string);
        Vec::from_iter(nodes.chain((!has_name).then(|| "..:1".into()))).join(",")
    }
}

impl FromStr for ConnectString {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let schemes = ["zookeeper://", "zk://", "tcp://"];
        let bare = schemes.iter().fold(text.to_owned(), |text, scheme| text.replace(scheme, ""));
        if let Some((_, hosts)) = bare.rsplit_once('@').filter(|(before, _)| !before.contains('/'))
        {
            return Err(ParseError::new(
                hosts,
                "comes after a user; give that and its password apart",
            ));
        }
        if let Some((scheme, _)) = bare.split_once("://") {
            return Err(ParseError::new(
                scheme,
                "is an unsupported scheme; write host:port, and for TLS give a CA file",
            ));
        }
        let (nodes, chroot) = bare.split_once('/').unwrap_or((&bare, ""));
        let chroot = chroot.trim_start_matches(is_padding).trim_end_matches([',', ' ']);
        if chroot.contains(',') {
            return Err(ParseError::new(text, "may have one chroot only, after the last host"));
        }
        Ok(Self { nodes: address_list(nodes, Some(DEFAULT_PORT))?, chroot: chroot.parse()? })
    }
}

impl fmt::Display for ConnectString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes: Vec<_> = self.nodes.iter().map(Address::to_string).collect();
        write!(f, "{}{}", nodes.join(","), self.chroot.as_str().trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use std::net::ToSocketAddrs;

    use super::*;

    #[test]
    fn it_reads_what_people_type() {
        for (typed, meant) in [
            ("a:1,b:2", "a:1,b:2"),
            (" a:1, b:2, ", "a:1,b:2"),
            ("a / / prod", "a:2181/prod"),
            ("a b\n", "a:2181,b:2181"),
            ("zk://a:1,zk://b:2/", "a:1,b:2"),
            ("a:1,[::1]:2/prod/eu/", "a:1,[::1]:2/prod/eu"),
        ] {
            assert_eq!(typed.parse::<ConnectString>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn a_bad_one_names_its_fault() {
        for (typed, fault) in [
            (" , ", "names no host"),
            ("a:1,b:x", r#""b:x" needs a port"#),
            ("tcp+tls://user:secret@a:1", r#""tcp+tls" is an unsupported scheme"#),
            ("a:1/x,b:2/x", "one chroot only"),
            ("a:1/../x", "cannot be the name"),
        ] {
            let error = typed.parse::<ConnectString>().unwrap_err().to_string();
            assert!(error.contains(fault), "{typed}: {error}");
        }
    }

    #[test]
    fn only_the_resolver_reads_the_clients_spelling_and_it_finds_the_same_address() {
        for typed in ["10.1.2.3:7", "[fd00::5]:7"] {
            let spelled = typed.parse::<ConnectString>().unwrap().for_client();
            let host = spelled.trim_end_matches(":7").trim_matches(['[', ']']);
            assert!(host.parse::<IpAddr>().is_err());
            assert_eq!((host, 7).to_socket_addrs().unwrap().next(), typed.parse().ok());
        }
    }
}
