//! Hosts and addresses, checked once and spelled one way.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use crate::parse_error::ParseError;

/// The names that stock `/etc/hosts` files give to loopback. RFC 6761 reserves those under `localhost` too.
const LOOPBACK_NAMES: [&str; 4] =
    ["localhost", "localhost.localdomain", "ip6-localhost", "ip6-loopback"];

/// An IP address or a DNS name. It holds no character that could disturb a log or a terminal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host(Arc<str>);

impl Host {
    /// The host as a resolver takes it: in lower case, and without brackets.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The IP address, unless this is a name.
    pub fn ip(&self) -> Option<IpAddr> {
        self.0.parse().ok()
    }

    /// Whether only this machine can reach it.
    pub fn is_loopback(&self) -> bool {
        let name = self.0.trim_end_matches('.');
        let is_loopback_name = LOOPBACK_NAMES.contains(&name) || name.ends_with(".localhost");
        self.ip().map_or(is_loopback_name, |ip| ip.is_loopback())
    }

    /// Whether it is `0.0.0.0` or `::`, which can be bound but not dialled.
    pub fn is_wildcard(&self) -> bool {
        self.ip().is_some_and(|ip| ip.is_unspecified())
    }
}

impl From<IpAddr> for Host {
    fn from(ip: IpAddr) -> Self {
        Self(ip.to_canonical().to_string().into())
    }
}

impl FromStr for Host {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(ip) = bare.parse::<IpAddr>() {
            return Ok(ip.into());
        }
        let in_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_');
        // Digits and dots alone are a mistyped IP address, or a port without its host.
        let is_name = text.chars().all(in_name) && text.contains(|c: char| c.is_alphabetic());
        // A command that is given such a name, as in a rollout, would take a leading hyphen for an option.
        if is_name && !text.starts_with('-') && text.len() <= 253 {
            Ok(Self(text.to_ascii_lowercase().into()))
        } else {
            Err(ParseError::new(text, "is neither an IP address nor a host name"))
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// `host:port`. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    host: Host,
    port: u16,
}

impl Address {
    /// The address of `port` on `host`.
    pub fn new(host: Host, port: u16) -> Self {
        Self { host, port }
    }

    fn parse(text: &str, default_port: Option<u16>) -> Result<Self, ParseError> {
        let (host, port) = host_and_port(text)?;
        let port = port.or(default_port);
        Ok(Self { host, port: port.ok_or_else(|| ParseError::new(text, "has no port"))? })
    }

    /// The host.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The host and the port, as socket functions such as `TcpStream::connect` take them.
    pub fn as_pair(&self) -> (&str, u16) {
        (self.host.as_str(), self.port)
    }
}

/// Reads `HOST` or `HOST:PORT`.
pub fn host_and_port(text: &str) -> Result<(Host, Option<u16>), ParseError> {
    let text = text.trim();
    if text.contains("://") {
        return Err(ParseError::new(text, "has a scheme; write host:port"));
    }
    match (text.parse(), text.rsplit_once(':')) {
        (Err(_), Some((host, port))) => match port.trim().parse() {
            _ if host.is_empty() => Err(ParseError::new(text, "has no host")),
            Ok(port @ 1..) => Ok((host.parse()?, Some(port))),
            _ => Err(ParseError::new(text, "needs a port from 1 to 65535")),
        },
        (host, _) => Ok((host?, None)),
    }
}

/// Reads a list separated by commas or spaces. Entries without a port get `default_port`.
pub fn address_list(text: &str, default_port: Option<u16>) -> Result<Vec<Address>, ParseError> {
    let entries = text.split([',', ';', ' ', '\t', '\r', '\n']).filter(|e| !e.is_empty());
    let list = entries.map(|entry| Address::parse(entry, default_port));
    let list = list.collect::<Result<Vec<_>, _>>()?;
    if list.is_empty() {
        return Err(ParseError::new(text, "names no host"));
    }
    Ok(list)
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::new(address.ip().into(), address.port())
    }
}

impl FromStr for Address {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::parse(text, None)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_pair() {
            (host, port) if host.contains(':') => f.pad(&format!("[{host}]:{port}")),
            (host, port) => f.pad(&format!("{host}:{port}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_has_one_spelling() {
        for (typed, spelled) in [
            (" App-1.Example:80\r\n", "app-1.example:80"),
            ("[0:0:0:0:0:0:0:1]:80", "[::1]:80"),
            ("[::ffff:10.0.0.5]:80", "10.0.0.5:80"),
        ] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), spelled);
        }
    }

    #[test]
    fn loopback_is_known_by_its_usual_names() {
        let is_loopback = |host: &str| host.parse::<Host>().unwrap().is_loopback();
        assert!(
            ["127.0.1.1", "::1", "LocalHost.", "db.localhost", "ip6-localhost"]
                .into_iter()
                .all(is_loopback)
        );
        assert!(!["10.0.0.5", "localhost.example", "notlocalhost"].into_iter().any(is_loopback));
    }

    #[test]
    fn a_bad_address_names_its_fault() {
        assert!("-Fconfig".parse::<Host>().is_err());
        for (typed, fault) in [
            ("host", "has no port"),
            ("::1", "has no port"),
            (":80", "has no host"),
            ("host:0", "needs a port"),
            ("host:65536", "needs a port"),
            ("10.0.0:80", "neither"),
            ("2181", "neither"),
            ("http://host:80", "has a scheme"),
            ("a\x1b[2J:80", r#""a\u{1b}[2J" is neither"#),
        ] {
            let error = typed.parse::<Address>().unwrap_err().to_string();
            assert!(error.contains(fault), "{typed}: {error}");
        }
    }
}
