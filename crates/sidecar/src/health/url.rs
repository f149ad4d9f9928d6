//! The URL of an HTTP check, in which the host and the port may be left out.

use std::fmt;
use std::str::FromStr;

use http::uri::PathAndQuery;
use zklb_net::host_and_port;
use zklb_registry::{Address, Host};

use crate::error::Error;

/// Where an HTTP check goes: `/healthz` on the program's own port, `:8081/healthz` on another port of its host, or a
/// whole URL such as `http://127.0.0.1:8081/healthz`.
#[derive(Clone, PartialEq, Eq)]
pub struct CheckUrl {
    host: Option<Host>,
    port: Option<u16>,
    pub(super) path: PathAndQuery,
}

impl CheckUrl {
    /// The server that it names for the `program`.
    pub(super) fn server(&self, program: &Address) -> Address {
        let host = self.host.as_ref().unwrap_or(program.host());
        Address::new(host.clone(), self.port.unwrap_or(program.port()))
    }
}

/// An error does not repeat the text, whose query may hold a secret.
impl FromStr for CheckUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        const FORMS: &str = "write /PATH, :PORT/PATH or http://HOST:PORT/PATH";
        let text = text.trim();
        let scheme = text.split_once("://").filter(|(scheme, _)| !scheme.contains(['/', '?']));
        let rest = match scheme {
            None => text,
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => rest,
            Some(_) => {
                return Err(Error::CheckUrl(
                    "it must be plain http; a health check can reach https by a command such as curl -fs",
                ));
            }
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (host, port) = match authority.strip_prefix(':').unwrap_or(authority) {
            "" if path.is_empty() => return Err(Error::CheckUrl(FORMS)),
            "" => (None, None),
            login if login.contains('@') => {
                return Err(Error::CheckUrl(
                    "it can have no login; a health check can log in by a command such as curl -fs",
                ));
            }
            port if port.bytes().all(|byte| byte.is_ascii_digit()) => (
                None,
                Some(port.parse().ok().filter(|port| *port > 0).ok_or(Error::CheckUrl(FORMS))?),
            ),
            _ => match host_and_port(authority).map_err(|_| Error::CheckUrl(FORMS))? {
                // Without a scheme, a lone word is more likely a path that lacks its slash.
                (_, None) if scheme.is_none() => return Err(Error::CheckUrl(FORMS)),
                (host, port) => (Some(host), port.or(Some(80))),
            },
        };
        let path = if path.starts_with('/') { path.parse() } else { format!("/{path}").parse() };
        let path = path.map_err(|_| {
            Error::CheckUrl("its path has a character that must be percent-encoded")
        })?;
        Ok(Self { host, port, path })
    }
}

/// Leaves out the path, whose query may hold a secret.
impl fmt::Debug for CheckUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CheckUrl")
            .field("host", &self.host)
            .field("port", &self.port)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_and_the_port_are_the_programs_unless_they_are_named() {
        let program = "10.0.0.5:9000".parse().unwrap();
        for (text, expected) in [
            (" /healthz?next=http://a ", "10.0.0.5:9000/healthz?next=http://a"),
            (":8081/healthz", "10.0.0.5:8081/healthz"),
            ("8081", "10.0.0.5:8081/"),
            ("HTTP://:8081?full", "10.0.0.5:8081/?full"),
            ("localhost:8081/up", "localhost:8081/up"),
            ("http://[::1]/up", "[::1]:80/up"),
        ] {
            let url = text.parse::<CheckUrl>().unwrap();
            assert_eq!(format!("{}{}", url.server(&program), url.path), expected);
        }
    }

    #[test]
    fn a_mistake_is_named_and_not_repeated() {
        for text in [
            "",
            "sesame",
            ":0/sesame",
            ":70000",
            "https://a/sesame",
            "http://u:sesame@a/",
            "/a sesame",
        ] {
            let error = text.parse::<CheckUrl>().unwrap_err().to_string();
            assert!(!error.contains("sesame"), "{error}");
        }
    }
}
