//! How to reach an ensemble, and as whom.

pub(crate) mod connect_string;
pub(crate) mod grants;
pub(crate) mod path;

use std::any::Any;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use zklb_net::tls::ClientTls;

use crate::client::acl::{Acl, Permission};
use crate::client::credentials::{Credentials, Scheme};
use crate::config::connect_string::ConnectString;
use crate::config::grants::Grants;

/// The session timeout of a new [`Config`].
pub const DEFAULT_SESSION_TIMEOUT: Duration = Duration::from_secs(6);
/// The session timeouts that can be asked for.
pub const SESSION_TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_hours(24);

/// The session that the clones of a shared [`Config`] use, while it is open. Its type is erased so that this module
/// does not depend on that of the session.
pub(crate) type SharedSlot = Arc<Mutex<Option<Weak<dyn Any + Send + Sync>>>>;

/// How to reach an ensemble.
///
/// ```no_run
/// # use zklb_zk::{ClientTls, Config, Credentials};
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let config = Config::new("zk1:2281,zk2:2281,zk3:2281/prod".parse()?)
///     .credentials(Credentials::digest("work", std::env::var("ZK_PASSWORD")?)?)
///     .tls(ClientTls::builder("zk-ca.crt").load()?);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) ensemble: ConnectString,
    pub(crate) session_timeout: Duration,
    pub(crate) credentials: Option<Credentials>,
    pub(crate) tls: Option<ClientTls>,
    grants: Option<Grants>,
    allows_cleartext_password: bool,
    /// Set if the clones of this `Config` share one session.
    pub(crate) shared: Option<SharedSlot>,
}

impl Config {
    /// The ensemble, with a session timeout of 6 s, no credentials and no TLS.
    pub fn new(ensemble: ConnectString) -> Self {
        let session_timeout = DEFAULT_SESSION_TIMEOUT;
        Self {
            ensemble,
            session_timeout,
            credentials: None,
            tls: None,
            grants: None,
            allows_cleartext_password: false,
            shared: None,
        }
    }

    /// How long ZooKeeper keeps a silent session, from 100 ms to 24 h. The ensemble may narrow it.
    pub fn session_timeout(self, timeout: Duration) -> Self {
        let session_timeout = timeout.clamp(*SESSION_TIMEOUTS.start(), *SESSION_TIMEOUTS.end());
        Self { session_timeout, ..self.unshared() }
    }

    /// Signs in as this user, who is then the only one allowed to change the znodes that the session creates.
    pub fn credentials(self, credentials: impl Into<Option<Credentials>>) -> Self {
        Self { credentials: credentials.into(), ..self.unshared() }
    }

    /// Lets a [digest](Credentials::digest) password go to another machine without TLS, so that anyone on the way can
    /// read it. By default such a session is never opened, and its users fail with that cause.
    pub fn allow_cleartext_password(self, allow: bool) -> Self {
        Self { allows_cleartext_password: allow, ..self.unshared() }
    }

    /// Whether these settings would send a digest password to another machine without TLS, and without
    /// [consent](Self::allow_cleartext_password). No session is opened then, so a program can check this and fail early.
    pub fn exposes_password(&self) -> bool {
        let is_remote = self.ensemble.nodes().iter().any(|node| !node.host().is_loopback());
        let is_digest = self.credentials.as_ref().is_some_and(|own| own.scheme == Scheme::Digest);
        is_digest && is_remote && self.tls.is_none() && !self.allows_cleartext_password
    }

    /// What others may do with the znodes that it creates. By default anyone may read them, and if there
    /// are no credentials, do anything.
    pub fn grants(self, grants: impl Into<Option<Grants>>) -> Self {
        Self { grants: grants.into(), ..self.unshared() }
    }

    /// Speaks only TLS to the ensemble. The files are read again whenever the connection is lost.
    ///
    /// The ZooKeeper client can use only the process's default rustls provider, and aws-lc-rs becomes that if there is
    /// none. So install a provider of your own before you connect.
    #[cfg(feature = "tls")]
    pub fn tls(self, tls: impl Into<Option<ClientTls>>) -> Self {
        Self { tls: tls.into(), ..self.unshared() }
    }

    /// Makes all the clients, servers, locks and observers that are given this `Config`, or a clone of it, use one
    /// session. By default each has its own.
    ///
    /// Each of them can be closed alone, which removes only its own znodes. The session ends when the last is dropped.
    /// It keeps a lease as a session for locks does, which costs eight tiny writes per session timeout.
    ///
    /// Call it last: a clone whose settings are changed afterwards no longer shares with the rest.
    pub fn shared(self) -> Self {
        Self { shared: Some(self.shared.unwrap_or_default()), ..self }
    }

    /// Stops sharing a session with earlier clones, because one session cannot have two sets of settings.
    fn unshared(self) -> Self {
        Self { shared: self.shared.map(|_| SharedSlot::default()), ..self }
    }

    /// The ensemble.
    pub fn ensemble(&self) -> &ConnectString {
        &self.ensemble
    }

    /// The ACL of the znodes that we create. If it would give nobody the right to change it, it is empty, which
    /// ZooKeeper refuses.
    pub(crate) fn acl(&self) -> Vec<Acl> {
        let mut acl = Vec::from_iter(self.credentials.iter().flat_map(Credentials::full_rights));
        match (&self.grants, &self.credentials) {
            (Some(Grants(entries)), _) => acl.extend_from_slice(entries),
            (None, Some(_)) => acl.push(Acl::anyone(Permission::READ)),
            (None, None) => acl.push(Acl::anyone(Permission::ALL)),
        }
        let has_admin = acl.iter().any(|entry| entry.permission.has(Permission::ADMIN));
        if has_admin { acl } else { Vec::new() }
    }
}
