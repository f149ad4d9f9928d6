//! Creating a service's znodes with our ACL, and protecting its two folders: that of the records, and the control
//! folder.

use zklb_zk::{Client, CreateMode, Error as ZkError, NodePath, Stat, children};

use crate::error::Error;
use crate::registry::Registry;

impl Registry {
    /// Gives this session's ACL to all of the service's znodes, and to their folders' parents if those are open to
    /// anyone. Returns each folder with the number of znodes that were protected in its tree, which is 0 if it had to
    /// be created.
    pub async fn protect(&self) -> Result<Vec<(NodePath, usize)>, Error> {
        let mut done = Vec::new();
        for folder in [self.folder(), self.control_folder()] {
            done.extend(self.protect_resolved(&folder).await?);
        }
        Ok(done)
    }

    /// Does what [`Self::protect`] does for the tree at any other path, such as a lock's.
    pub async fn protect_path(&self, path: &NodePath) -> Result<Vec<(NodePath, usize)>, Error> {
        self.protect_resolved(&self.zookeeper().resolve(path)).await
    }

    /// Protects the tree at `top`, and creates it if it is missing. The time limit applies to each znode separately, so
    /// the tree may be of any size.
    async fn protect_resolved(&self, top: &NodePath) -> Result<Vec<(NodePath, usize)>, Error> {
        let zk = self.zookeeper();
        let mut done = Vec::new();
        let create = async |client: Client| match client.check_stat(top.as_str()).await? {
            Some(_) => Ok(false),
            None => client.mkdir(top.as_str()).await.map(|()| true),
        };
        let is_new = self.ask(top, create).await?;
        if let Some(parent) = &top.parent().filter(|parent| parent.parent().is_some())
            && self.ask(parent, async |client| zk.protect_if_open(&client, parent).await).await?
        {
            done.push((parent.clone(), 1));
        }
        let mut left = vec![top.clone()];
        let mut count = 0;
        while let Some(path) = &left.pop() {
            // A znode is protected before it is listed, so that no child can be added unseen.
            let close = async |client| match zk.protect(&client, path).await {
                Ok(()) => children(&client, path).await.map(Some),
                Err(ZkError::NoNode) => Ok(None),
                Err(error) => Err(error),
            };
            let Some(names) = self.ask(path, close).await? else { continue };
            left.extend(names.iter().filter_map(|name| path.child(name).ok()));
            count += 1;
        }
        done.push((top.clone(), if is_new { 0 } else { count }));
        Ok(done)
    }

    /// Warns if the folders are not as safe as our credentials suggest.
    pub(crate) async fn audit(&self) {
        for folder in [self.folder(), self.control_folder()] {
            self.zookeeper().audit(&folder).await;
        }
    }

    /// Creates the control folder if we have credentials. Whoever creates it decides who may write the settings, so
    /// that must not be left to the first who comes.
    pub(crate) async fn create_control_folder(&self, client: &Client) {
        let zk = self.zookeeper();
        let control_folder = self.control_folder();
        if zk.is_signed_in() {
            let _ = client.mkdir(control_folder.as_str()).await;
            zk.audit_writers(client, &control_folder).await;
        }
    }

    /// Creates `path`, and any of its parents.
    pub(crate) async fn create(
        &self,
        client: &Client,
        path: &NodePath,
        data: &[u8],
        mode: CreateMode,
    ) -> Result<Stat, ZkError> {
        let create = || client.create(path.as_str(), data, mode);
        let (stat, _) = match create().await {
            // The parents are created only after a failure, because creating a folder that exists may be forbidden.
            Err(ZkError::NoNode) => {
                let folder = path.parent().unwrap_or_default();
                client.mkdir(folder.as_str()).await?;
                create().await?
            }
            created => created?,
        };
        Ok(stat)
    }
}
