//! Connect strings as people type them.

use std::fmt;
use std::str::FromStr;

use zklb_net::{Address, ParseError, address_list};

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
}

impl FromStr for ConnectString {
    type Err = ParseError;

    /// People put passwords into connect strings, so an error quotes no part that could be one.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::parse(text).map_err(|error| match text.contains('@') {
            true => ParseError::new("@", "comes after a user; give that and its password apart"),
            false => error.without_secrets(),
        })
    }
}

impl ConnectString {
    fn parse(text: &str) -> Result<Self, ParseError> {
        let schemes = ["zookeeper://", "zk://", "tcp://"];
        let bare = schemes.iter().fold(text.to_owned(), |text, scheme| text.replace(scheme, ""));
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
            ("zk://user:secret@a:1", "comes after a user"),
            ("tcp+tls://a:1", r#""tcp+tls" is an unsupported scheme"#),
            ("a:1/x,b:2/x", "one chroot only"),
            ("a:1/../x", "cannot be the name"),
        ] {
            let error = typed.parse::<ConnectString>().unwrap_err().to_string();
            assert!(error.contains(fault), "{typed}: {error}");
        }
    }
}
