//! The credentials with which a session signs in to ZooKeeper.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sha1::{Digest, Sha1};
use zklb_net::ParseError;

use crate::client::acl::{Acl, Permission};

/// A user and its password, which `Debug` does not show.
#[derive(Clone)]
pub struct Credentials {
    pub(crate) scheme: Scheme,
    pub(crate) user: String,
    pub(crate) password: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheme {
    Digest,
    Sasl,
}

impl Credentials {
    /// For the `digest` scheme, which needs nothing set up in ZooKeeper. The password travels as it is, so
    /// an ensemble on another machine needs TLS too, or [consent](crate::Config::allow_cleartext_password).
    pub fn digest(user: &str, password: impl Into<String>) -> Result<Self, ParseError> {
        Self::new(Scheme::Digest, user, password.into())
    }

    /// For SASL DIGEST-MD5, as a user in the `Server` section of the ensemble's JAAS file. The user and the
    /// password must be ASCII.
    pub fn sasl(user: &str, password: impl Into<String>) -> Result<Self, ParseError> {
        let own = Self::new(Scheme::Sasl, user, password.into())?;
        // The client library hashes UTF-8 where ZooKeeper hashes Latin-1, and does not escape the user's name.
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

    /// The ACL entries that give this user every right. ZooKeeper's shorthand `auth` is not used, because it would also
    /// stand for our client certificate, which others may share.
    pub(crate) fn full_rights(&self) -> Vec<Acl> {
        let digest = |login: String| {
            let user = login.split(':').next().unwrap_or_default();
            let id = format!("{user}:{}", STANDARD.encode(Sha1::digest(&login)));
            Acl::new(Permission::ALL, "digest", &id)
        };
        match self.scheme {
            Scheme::Digest => self.digest_logins().into_iter().map(digest).collect(),
            Scheme::Sasl => vec![Acl::new(Permission::ALL, "sasl", &self.user)],
        }
    }

    pub(crate) fn is_ascii(&self) -> bool {
        self.user.is_ascii() && self.password.is_ascii()
    }

    /// The logins to sign in with: `user:password` and, if that is not ASCII, a second one with its other bytes
    /// percent-encoded.
    ///
    /// ZooKeeper decodes a login in its JVM's charset before it hashes it, so only the encoded login has the same hash
    /// everywhere. The first is sent too, in order to share znodes with other clients. An ASCII JVM decodes all other
    /// letters alike, so the hash that it makes of the first login must never be granted anything.
    pub(crate) fn digest_logins(&self) -> Vec<String> {
        let login = format!("{}:{}", self.user, self.password);
        let encode = |byte: u8| match byte.is_ascii() {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        };
        let encoded = login.bytes().map(encode).collect();
        if self.is_ascii() { vec![login] } else { vec![login, encoded] }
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
