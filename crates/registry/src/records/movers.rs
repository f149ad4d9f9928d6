//! The listeners that carry out a [`Shed`](crate::Shed), and what they report back.
//!
//! Each such mover keeps one ephemeral znode in the service's folder `movers`. The kernel tells an observer how many
//! connections its program has, but not which of them have been asked to leave. Only the movers know that.

use std::convert::Infallible;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::sleep;
use zklb_log::warn;
use zklb_net::sys;
use zklb_zk::{Client, Data, Error as ZkError, NodePath, children, read_children, watch_children};

use crate::error::Error;
use crate::logged_backoff::LoggedBackoff;
use crate::records::node::Node;
use crate::registry::Registry;

const MOVERS: &str = "movers";
/// The pause after a write. Changes meanwhile merge into the next one.
const WRITE_GAP: Duration = Duration::from_millis(50);

/// What one mover says in its znode.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct MoverReport {
    /// The zone whose servers the mover prefers.
    pub zone: Option<String>,
    /// The servers that it has lately asked connections to leave, or on which such connections are still open.
    pub servers: Vec<Departures>,
}

/// The connections that one mover has asked to leave one server.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Departures {
    /// The name of the server's znode.
    pub server: String,
    /// The last round that the mover has carried out.
    pub round: u64,
    /// How many connections it has asked in that round.
    pub asked: u32,
    /// How many that were asked in any round are expected to close at any moment.
    pub leaving: u32,
    /// How many have had their goodbye and stay open, as for a long call. They are no load.
    pub finishing: u32,
}

/// The movers of one service.
#[derive(Clone, Debug)]
pub struct Movers {
    registry: Registry,
    folder: NodePath,
}

impl Movers {
    /// The movers of `registry`'s service.
    pub fn new(registry: &Registry) -> Self {
        Self { registry: registry.clone(), folder: registry.control_node(MOVERS) }
    }

    /// Makes this process a mover and keeps its latest report published, until the registry is closed.
    pub async fn join(self, reports: watch::Receiver<MoverReport>) {
        let Self { registry, folder } = &self;
        let name = sys::unique_id().to_string();
        let node = Node::new(registry, folder.child(&name).unwrap_or_default());
        let publish = async |client: Client| {
            let mut reports = reports.clone();
            loop {
                let data = serde_json::to_vec(&*reports.borrow_and_update()).unwrap_or_default();
                node.put(&client, &data).await?;
                sleep(WRITE_GAP).await;
                if reports.changed().await.is_err() {
                    return std::future::pending::<Result<Infallible, _>>().await;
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

    /// Waits until the service has a mover. That costs ZooKeeper one watch, and no reads.
    pub async fn wait_for_any(&self) {
        let wait = async |client: Client| loop {
            let (names, watcher) = watch_children(&client, &self.folder).await?;
            if !names.is_empty() {
                return Ok(());
            }
            watcher.changed().await;
        };
        let mut backoff = LoggedBackoff::new(&self.registry, format!("read {}", self.folder));
        while let Err(error) = self.registry.zookeeper().retry(wait).await {
            backoff.wait_after(error).await;
        }
    }

    /// Reads the report of every mover. One that cannot be read or understood reads as empty.
    pub async fn read(&self) -> Result<Vec<MoverReport>, Error> {
        let read = async |client: Client| {
            let names = children(&client, &self.folder).await?;
            let results = read_children(&client, &self.folder, &names).await?;
            let decode = |(_, result): (_, Result<Data, ZkError>)| match result {
                Ok((data, _)) => Some(serde_json::from_slice(&data).unwrap_or_default()),
                Err(ZkError::NoNode) => None,
                Err(error) => {
                    let cause = self.registry.zookeeper().explain(&error);
                    warn!("cannot read what a listener reports under {}: {cause}", self.folder);
                    Some(MoverReport::default())
                }
            };
            Ok(results.into_iter().filter_map(decode).collect())
        };
        self.registry.ask(&self.folder, read).await
    }
}
