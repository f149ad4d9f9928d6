//! Who we are to ZooKeeper.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sha1::{Digest, Sha1};
use zookeeper_client::{AuthId, Connector, SaslOptions};

use crate::config::parse_error::ParseError;

/// A user and its password, which `Debug` does not show.
#[derive(Clone)]
pub struct Credentials {
    pub(crate) scheme: Scheme,
    pub(crate) user: String,
    password: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheme {
    Digest,
    Sasl,
}

impl Credentials {
    /// For the `digest` scheme, which needs nothing set up in ZooKeeper. The password travels as it is, so
    /// use TLS too.
    pub fn digest(user: &str, password: impl Into<String>) -> Result<Self, ParseError> {
        Self::new(Scheme::Digest, user, password.into())
    }

    /// For SASL DIGEST-MD5, as a user in the `Server` section of the ensemble's JAAS file. The user and the
    /// password must be ASCII.
    pub fn sasl(user: &str, password: impl Into<String>) -> Result<Self, ParseError> {
        let own = Self::new(Scheme::Sasl, user, password.into())?;
        // The client hashes UTF-8 where ZooKeeper hashes Latin-1, and does not escape the user's name.
        if !own.password.is_ascii() || !own.user.is_ascii() || own.user.contains(['"', '\\']) {
            return Err(ParseError::new(
                user,
                "needs a name and a password in plain ASCII for SASL",
            ));
        }
        Ok(own)
    }

    fn new(scheme: Scheme, user: &str, password: String) -> Result<Self, ParseError> {
        match user.trim().split_once(':') {
            // What follows the colon is a password, and must not be quoted.
            Some((user, _)) => {
                Err(ParseError::new(user, "is followed by a colon; give the password apart"))
            }
            None if user.trim().is_empty() => Err(ParseError::new(user, "is no user name")),
            None if password.is_empty() => Err(ParseError::new(user, "has an empty password")),
            None => Ok(Self { scheme, user: user.trim().into(), password }),
        }
    }

    pub(crate) fn sign_in(&self, connector: Connector) -> Connector {
        let Self { scheme, user, password } = self.clone();
        match scheme {
            Scheme::Digest => {
                connector.with_auth("digest", format!("{user}:{password}").as_bytes())
            }
            Scheme::Sasl => connector.with_sasl(SaslOptions::digest_md5(user, password)),
        }
    }

    /// Our name in an ACL. ZooKeeper's shorthand `auth` would also stand for our client certificate, which
    /// others may share.
    pub(crate) fn id(&self) -> AuthId {
        let Self { scheme, user, password } = self;
        match scheme {
            Scheme::Digest => {
                let hash = Sha1::digest(format!("{user}:{password}"));
                AuthId::new("digest", &format!("{user}:{}", STANDARD.encode(hash)))
            }
            Scheme::Sasl => AuthId::new("sasl", user),
        }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Credentials");
        fields.field("scheme", &self.scheme).field("user", &self.user).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_shows_neither_in_debug_nor_in_an_error() {
        for (user, password) in [("app", "hunter2"), ("app:hunter2", "x"), (" ", "hunter2")] {
            let outcome = Credentials::digest(user, password);
            assert_eq!(outcome.is_ok(), user == "app");
            assert!(!format!("{outcome:?}").contains("hunter2"), "{outcome:?}");
        }
    }

    #[test]
    fn a_sasl_password_that_could_never_match_is_refused_at_once() {
        assert!(Credentials::sasl("app", "wörd").unwrap_err().to_string().contains("ASCII"));
    }
}
