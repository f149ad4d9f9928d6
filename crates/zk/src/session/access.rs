//! Checking and setting ACLs, and explaining why ZooKeeper has denied us access.

use zklb_log::warn;

use crate::client::Client;
use crate::client::acl::{Acl, Permission};
use crate::client::credentials::{Credentials, Scheme};
use crate::client::error::Error;
use crate::config::path::NodePath;
use crate::session::ZooKeeper;

impl ZooKeeper {
    /// Whether the session has credentials, which shows that its znodes are meant to be protected.
    pub fn is_signed_in(&self) -> bool {
        self.config.credentials.is_some()
    }

    /// Describes `error`, with its likely cause if it is about access rights.
    pub fn explain(&self, error: &Error) -> String {
        match (error, &self.config.credentials) {
            (Error::NoAuth, None) => {
                "permission is denied, and no user and password are set".into()
            }
            // ZooKeeper accepts any digest password, and treats a wrong one as another user of the same name.
            (Error::NoAuth, Some(own @ Credentials { scheme: Scheme::Digest, user, .. })) => {
                format!(
                    "permission is denied: the password of {user:?} is wrong, or that user has no rights here{}",
                    charset_advice(own)
                )
            }
            (Error::NoAuth, Some(Credentials { user, .. })) => {
                format!("permission is denied to the user {user:?}")
            }
            (Error::InvalidAcl, Some(Credentials { scheme: Scheme::Sasl, .. })) => {
                "the ensemble is not set up for SASL, or for another scheme in our ACL".into()
            }
            (Error::InvalidAcl, _) => {
                "our ACL gives nobody the right \"a\", or has a scheme that the ensemble is not set up for".into()
            }
            _ => error.to_string(),
        }
    }

    /// If the session has credentials, warns when the folder at `path` is open to anyone or belongs to another password
    /// of our user. An open parent counts too, since anyone can then replace the folder while it is empty.
    pub async fn audit(&self, path: &NodePath) {
        let Some(own) = &self.config.credentials else { return };
        for path in [path, &path.parent().unwrap_or_default()] {
            let read = self.retry(|client| async move { client.get_acl(path.as_str()).await });
            let Ok(acl) = read.await else { continue };
            if is_open(&acl) {
                let remedy = if path.parent().is_some() {
                    "\"zklb protect\" closes it"
                } else {
                    "use a path further down"
                };
                return warn!(
                    "anyone may change {path} in ZooKeeper, whatever our credentials; {remedy}"
                );
            } else if hides_hash_of(&own.user, &acl) && own.scheme == Scheme::Digest {
                let user = &own.user;
                let advice = charset_advice(own);
                return warn!(
                    "the password of {user:?} is wrong: {path} is kept by another{advice}"
                );
            }
        }
    }

    /// Warns if somebody whom our ACL does not name may change the znode at `path`. One that is open to anyone is
    /// left to [`Self::audit`].
    pub async fn audit_writers(&self, client: &Client, path: &NodePath) {
        let Ok(acl) = client.get_acl(path.as_str()).await else { return };
        let own = self.config.acl();
        let is_ours = |entry: &&Acl| own.iter().any(|ours| name(ours) == name(entry));
        let mut writers = acl.iter().filter(|entry| may_change(entry));
        if let Some(outsider) = writers.find(|entry| !is_ours(entry)).filter(|_| !is_open(&acl)) {
            warn!(
                "{:?} may change {path} in ZooKeeper, though our ACL does not say so",
                name(outsider)
            );
        }
    }

    /// Gives our ACL to the znode at `path`.
    pub async fn protect(&self, client: &Client, path: &NodePath) -> Result<(), Error> {
        client.set_acl(path.as_str(), &self.config.acl()).await
    }

    /// Gives our ACL to the znode at `path` if anyone may change it now. Returns whether that was so.
    pub async fn protect_if_open(&self, client: &Client, path: &NodePath) -> Result<bool, Error> {
        if !client.get_acl(path.as_str()).await.is_ok_and(|acl| is_open(&acl)) {
            return Ok(false);
        }
        self.protect(client, path).await.map(|()| true)
    }
}

/// Advice for a login that is not ASCII. An ACL with only the hash of its UTF-8 form admits nobody while ZooKeeper's
/// JVM uses another charset.
fn charset_advice(own: &Credentials) -> &'static str {
    match own.is_ascii() {
        true => "",
        false => {
            "; since the name or the password is not ASCII, ZooKeeper may also need -Dfile.encoding=UTF-8"
        }
    }
}

/// The identity that an entry is for, without the hash of a digest user.
fn name(entry: &Acl) -> String {
    match (entry.scheme.as_str(), entry.id.split_once(':')) {
        ("digest", Some((user, _))) => format!("digest:{user}"),
        (scheme, _) => format!("{scheme}:{}", entry.id),
    }
}

fn may_change(entry: &Acl) -> bool {
    !Permission::READ.has(entry.permission)
}

fn is_open(acl: &[Acl]) -> bool {
    acl.iter().any(|entry| name(entry) == "world:anyone" && may_change(entry))
}

/// Whether `user` is an admin whose hash is hidden from us. ZooKeeper shows `x` for the hashes to all but a znode's
/// admins, so this means that our password is not that user's.
fn hides_hash_of(user: &str, acl: &[Acl]) -> bool {
    let hidden = format!("{user}:x");
    acl.iter().any(|entry| {
        entry.scheme == "digest" && entry.id == hidden && entry.permission.has(Permission::ADMIN)
    })
}
