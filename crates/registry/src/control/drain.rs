//! Orders to drain. One names a server's id, which is new at each start, so a restart ends it.

use std::time::Duration;

use serde_json::{Value, json};
use zklb_zk::zookeeper_client::{Client, CreateMode, Error as ZkError};
use zklb_zk::{NodePath, children};

use crate::control::live::Live;
use crate::error::Error;
use crate::registry::Registry;
use crate::settings::value::pace;

/// An unlisted server may only be cut off from ZooKeeper, so its order is kept this long.
const KEEP_FOR: Duration = Duration::from_hours(24);

/// Tells a server to admit nobody, and to move its sessions away.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DrainOrder {
    /// Sessions a second, if not the server's rebalancing rate.
    pub rate: Option<f64>,
}

impl DrainOrder {
    /// An order to drain at `rate`.
    pub fn new(rate: Option<f64>) -> Self {
        Self { rate }
    }

    /// Never fails, since the znode is an order by its mere existence.
    fn decode(data: &[u8]) -> Self {
        let json: Value = serde_json::from_slice(data).unwrap_or_default();
        Self { rate: pace(&json["rate"].to_string()).ok() }
    }
}

/// The place for one server's drain order.
#[derive(Debug)]
pub struct Drain {
    registry: Registry,
    folder: NodePath,
    path: NodePath,
}

impl Drain {
    /// The place for the order to the server whose record is called `id`.
    pub fn of(registry: &Registry, id: &str) -> Result<Self, zklb_zk::ParseError> {
        let folder = registry.own("drain");
        Ok(Self { registry: registry.clone(), path: folder.child(id)?, folder })
    }

    /// Follows the order in the background. Needs a tokio runtime.
    pub fn follow(&self) -> Live<Option<DrainOrder>> {
        let interpret =
            |found: Option<(Vec<u8>, _)>| Some(found.map(|(data, _)| DrainOrder::decode(&data)));
        Live::follow(&self.registry, self.path.clone(), interpret)
    }

    /// Gives the order, or changes it. Also clears away old ones that crashed servers have left.
    pub async fn order(&self, order: DrainOrder) -> Result<(), Error> {
        let data = &json!({ "rate": order.rate }).to_string().into_bytes();
        let write = |client: Client| async move {
            let order = match self
                .registry
                .create(&client, &self.path, data, CreateMode::Persistent)
                .await
            {
                Err(ZkError::NodeExists) => client.set_data(self.path.as_str(), data, None).await?,
                created => created?,
            };
            let _ = self.sweep(&client, Duration::from_millis(order.mtime.unsigned_abs())).await;
            Ok(())
        };
        self.registry.ask(&self.path, write).await
    }

    /// Takes the order back. Returns whether there was one.
    pub async fn withdraw(&self) -> Result<bool, Error> {
        let delete = |client: Client| async move {
            match client.delete(self.path.as_str(), None).await {
                Err(ZkError::NoNode) => Ok(false),
                deleted => deleted.map(|()| true),
            }
        };
        self.registry.ask(&self.path, delete).await
    }

    /// `now` is by ZooKeeper's clock, as the orders' times are.
    async fn sweep(&self, client: &Client, now: Duration) -> Result<(), ZkError> {
        let listed = children(client, &self.registry.folder()).await?;
        for id in children(client, &self.folder).await?.iter().filter(|id| !listed.contains(id)) {
            let path = format!("{}/{id}", self.folder);
            if let Some(stat) = client.check_stat(&path).await?
                && Duration::from_millis(stat.mtime.unsigned_abs()) + KEEP_FOR < now
            {
                client.delete(&path, Some(stat.version)).await?;
            }
        }
        Ok(())
    }
}
