//! Keeping znodes from strangers, and naming the cause when we are the stranger.

use zklb_log::warn;
use zookeeper_client::{Acl, AuthId, Client, CreateMode, CreateOptions, Error, Permission};

use crate::children::children;
use crate::credentials::{Credentials, Scheme};
use crate::path::NodePath;
use crate::session::ZooKeeper;

impl ZooKeeper {
    /// How to create a znode, with our ACL.
    pub fn creating(&self, mode: CreateMode) -> CreateOptions<'_> {
        mode.with_acls(self.acl.0.as_slice().into())
    }

    /// Whether there are credentials, and so whether strangers are meant to be kept out.
    pub fn is_signed_in(&self) -> bool {
        self.config.credentials.is_some()
    }

    /// `error`, with its likely cause if that is a matter of rights.
    pub fn explain(&self, error: &Error) -> String {
        match (error, &self.config.credentials) {
            (Error::NoAuth, None) => {
                "permission is denied, and no user and password are set".into()
            }
            // ZooKeeper takes any digest password, as that of some other user of the same name.
            (Error::NoAuth, Some(Credentials { scheme: Scheme::Digest, user, .. })) => {
                format!(
                    "permission is denied: the password of {user:?} is wrong, or that user has no rights here"
                )
            }
            (Error::NoAuth, Some(Credentials { user, .. })) => {
                format!("permission is denied to the user {user:?}")
            }
            (Error::InvalidAcl, _) => {
                "our ACL is empty, or has a scheme that the ensemble is not set up for".into()
            }
            _ => error.to_string(),
        }
    }

    /// With credentials, warns if the folder at `path` is open to anyone or is kept by another password. An
    /// open parent counts too, since there anyone can replace the folder while it is empty.
    pub async fn audit(&self, path: &NodePath) {
        let Some(own) = &self.config.credentials else { return };
        for path in [path, &path.parent().unwrap_or_default()] {
            let read = self.retry(|client| async move { client.get_acl(path.as_str()).await });
            let Ok((acl, _)) = read.await else { continue };
            if is_open(&acl) {
                let cure = if path.parent().is_some() {
                    "\"zklb protect\" closes it"
                } else {
                    "use a path further down"
                };
                return warn!(
                    "anyone may change {path} in ZooKeeper, whatever our credentials; {cure}"
                );
            } else if hides_hash_of(&own.user, &acl) && own.scheme == Scheme::Digest {
                return warn!("the password of {:?} is wrong: {path} is kept by another", own.user);
            }
        }
    }

    /// Gives our ACL to `path`, which it creates if need be, and to all below it. So it does to the parent alone,
    /// if that is open to anyone and is not the root. Returns each of the two, with its number of znodes.
    pub async fn protect(
        &self,
        client: &Client,
        path: &NodePath,
    ) -> Result<Vec<(NodePath, usize)>, Error> {
        let close = async |path: &NodePath| client.set_acl(path.as_str(), &self.acl.0, None).await;
        if client.check_stat(path.as_str()).await?.is_none() {
            client.mkdir(path.as_str(), &self.creating(CreateMode::Persistent)).await?;
        }
        let mut done = Vec::new();
        if let Some(parent) = path.parent().filter(|parent| parent.parent().is_some())
            && client.get_acl(parent.as_str()).await.is_ok_and(|(acl, _)| is_open(&acl))
        {
            close(&parent).await?;
            done.push((parent, 1));
        }
        let (mut left, mut count) = (vec![path.clone()], 0);
        while let Some(path) = left.pop() {
            // Closed before it is listed, so that no child can be added unseen.
            match close(&path).await {
                Err(Error::NoNode) => continue,
                closed => closed?,
            };
            count += 1;
            left.extend(
                children(client, &path).await?.iter().filter_map(|name| path.child(name).ok()),
            );
        }
        done.push((path.clone(), count));
        Ok(done)
    }
}

fn is_open(acl: &[Acl]) -> bool {
    acl.iter().any(|entry| {
        *entry.auth_id() == AuthId::anyone() && !Permission::READ.has(entry.permission())
    })
}

/// ZooKeeper shows `x` for the hashes to all but a znode's admins.
fn hides_hash_of(user: &str, acl: &[Acl]) -> bool {
    let hidden = AuthId::new("digest", &format!("{user}:x"));
    acl.iter().any(|entry| *entry.auth_id() == hidden && entry.permission().has(Permission::ADMIN))
}
