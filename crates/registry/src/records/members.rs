//! A folder in which each process of one kind keeps an ephemeral znode with its latest report, in JSON.

use std::convert::Infallible;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::sleep;
use zklb_log::warn;
use zklb_net::sys;
use zklb_zk::{Client, Data, Error as ZkError, NodePath, children, read_children};

use crate::error::Error;
use crate::logged_backoff::LoggedBackoff;
use crate::records::node::Node;
use crate::registry::Registry;

/// The pause after a write. Changes meanwhile merge into the next one.
const WRITE_GAP: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub(crate) struct Members {
    pub(crate) registry: Registry,
    pub(crate) folder: NodePath,
}

impl Members {
    /// The members in the folder `name` of `registry`'s service.
    pub(crate) fn new(registry: &Registry, name: &'static str) -> Self {
        Self { registry: registry.clone(), folder: registry.control_node(name) }
    }

    /// Makes this process a member and keeps its latest report published, until the registry is closed.
    pub(crate) async fn join(&self, reports: watch::Receiver<impl Serialize>) {
        let Self { registry, folder } = self;
        let name = sys::unique_id().to_string();
        let node = &Node::new(registry, folder.child(&name).unwrap_or_default());
        let publish = |client: Client| {
            let mut reports = reports.clone();
            async move {
                loop {
                    let data =
                        serde_json::to_vec(&*reports.borrow_and_update()).unwrap_or_default();
                    node.put(&client, &data).await?;
                    sleep(WRITE_GAP).await;
                    if reports.changed().await.is_err() {
                        return std::future::pending::<Result<Infallible, _>>().await;
                    }
                }
            }
        };
        let mut backoff = LoggedBackoff::new(registry, format!("register under {folder}"));
        loop {
            tokio::select! {
                () = registry.zookeeper().closing() => return,
                error = registry.while_connected(publish) => backoff.wait_after(error).await,
            }
        }
    }

    /// Reads the report of every member. One that cannot be read or understood reads as the default.
    pub(crate) async fn read<T: DeserializeOwned + Default>(&self) -> Result<Vec<T>, Error> {
        let read = |client: Client| async move {
            let names = children(&client, &self.folder).await?;
            let results = read_children(&client, &self.folder, &names).await?;
            let decode = |(_, result): (_, Result<Data, ZkError>)| match result {
                Ok((data, _)) => Some(serde_json::from_slice(&data).unwrap_or_default()),
                Err(ZkError::NoNode) => None,
                Err(error) => {
                    let cause = self.registry.zookeeper().explain(&error);
                    warn!("cannot read what a listener reports under {}: {cause}", self.folder);
                    Some(T::default())
                }
            };
            Ok(results.into_iter().filter_map(decode).collect())
        };
        self.registry.ask(&self.folder, read).await
    }
}
