//! The ephemeral znode of one record.

use zklb_log::info;
use zklb_zk::{Client, CreateMode, Ephemeral, Error, NodePath, Operation, Stat};

use crate::registry::Registry;

#[derive(Debug)]
pub(super) struct Node {
    pub(super) registry: Registry,
    pub(super) path: NodePath,
    own: Ephemeral,
}

impl Node {
    pub(super) fn new(registry: &Registry, path: NodePath) -> Self {
        Self { own: registry.zookeeper().ephemeral(path.clone()), registry: registry.clone(), path }
    }

    /// Writes `data`, and makes sure that it is in an ephemeral znode which we created, whatever was at the path
    /// before.
    pub(super) async fn put(&self, client: &Client, data: &[u8]) -> Result<Stat, Error> {
        let stat = match client.set_data(self.path.as_str(), data, None).await {
            Ok(stat) if self.own.is_ours(&stat, client) => return Ok(stat),
            // The znode is not the one that we created. It would be deleted with another session, or never, so it is
            // replaced.
            Ok(_) => self.replace(client, data).await?,
            Err(Error::NoNode) => {
                self.registry.create_control_folder(client).await;
                self.create(client, data).await?
            }
            Err(error) => return Err(error),
        };
        info!("registered as {}", self.path);
        Ok(stat)
    }

    pub(super) async fn create(&self, client: &Client, data: &[u8]) -> Result<Stat, Error> {
        self.own.creating();
        let created = self.registry.create(client, &self.path, data, CreateMode::Ephemeral).await;
        created.inspect(|stat| self.own.created(stat))
    }

    /// Deletes and creates the znode in one transaction, so that no listing lacks it.
    pub(super) async fn replace(&self, client: &Client, data: &[u8]) -> Result<Stat, Error> {
        let path = self.path.as_str();
        self.own.creating();
        client
            .multi(&[Operation::Delete(path), Operation::Create(path, data, CreateMode::Ephemeral)])
            .await?;
        client.set_data(path, data, None).await.inspect(|stat| self.own.created(stat))
    }

    /// Fires the watches on the folder's children, by creating and deleting `<id>.wake` in one transaction, which no
    /// listing shows. Creating the record anew would not do, because readers choose between two records of one address
    /// by their age.
    pub(super) async fn wake_watchers(&self, client: &Client) -> Result<(), Error> {
        let sibling = format!("{}.wake", self.path);
        let create = Operation::Create(&sibling, &[], CreateMode::Ephemeral);
        Ok(client.multi(&[create, Operation::Delete(&sibling)]).await?)
    }

    pub(super) async fn remove(&self, client: &Client) -> Result<(), Error> {
        match client.delete(self.path.as_str(), None).await {
            Err(Error::NoNode) => Ok(()),
            outcome => outcome,
        }
    }
}
