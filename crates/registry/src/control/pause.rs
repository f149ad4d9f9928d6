//! Pausing the transactions of a database's service, as for a switchover.
//!
//! The order is the ephemeral znode `pause`, so it ends with the tool that has given it. Each listener that can pause
//! has a znode in the folder `pausable`, in which it confirms an order once none of its transactions is open.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use zklb_log::warn;
use zklb_zk::{Client, CreateMode, Error as ZkError, NodePath};

use crate::control::live::Live;
use crate::error::Error;
use crate::records::members::Members;
use crate::registry::Registry;

/// An order that new transactions wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct PauseOrder {
    /// Tells this order from earlier ones. It is not zero.
    pub number: u64,
    /// How long after first seeing the order a listener resumes by itself, even if it cannot reach ZooKeeper.
    pub limit_ms: u64,
    /// Asks each observer for a check that begins from now on, and to publish this number with its outcome.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<u64>,
}

impl PauseOrder {
    /// The longest that the pause lasts.
    pub fn limit(&self) -> Duration {
        Duration::from_millis(self.limit_ms)
    }
}

/// What a listener says about pausing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct PauseReport {
    /// The name of its machine.
    pub host: String,
    /// Where it takes connections.
    pub listen: String,
    /// The number of the order that it follows, if there is one.
    pub number: Option<u64>,
    /// How many of its connections have yet to come to rest.
    pub busy: u32,
    /// How many have come to rest, or cannot be held, and would end with their server.
    pub pinned: u32,
}

/// The pauses of one service.
#[derive(Clone, Debug)]
pub struct Pauses {
    listeners: Members,
    path: NodePath,
}

impl Pauses {
    /// The pauses of `registry`'s service.
    pub fn new(registry: &Registry) -> Self {
        Self { listeners: Members::new(registry, "pausable"), path: registry.control_node("pause") }
    }

    /// Follows the order in the background. Needs a tokio runtime.
    pub fn follow(&self) -> Live<Option<PauseOrder>> {
        let path = self.path.clone();
        Live::follow(&self.listeners.registry, self.path.clone(), move |found| {
            let order = found.map(|(data, _)| serde_json::from_slice(&data)).transpose();
            Some(
                order
                    .inspect_err(|_| warn!("ignoring {path}, which is no order to pause"))
                    .unwrap_or_default(),
            )
        })
    }

    /// Keeps a listener's latest report published, until the registry is closed.
    pub async fn report(&self, reports: watch::Receiver<PauseReport>) {
        self.listeners.join(reports).await;
    }

    /// The reports of all the listeners that can pause.
    pub async fn reports(&self) -> Result<Vec<PauseReport>, Error> {
        self.listeners.read().await
    }

    /// Gives `order`, which lasts until the registry is closed at most. `None` if another pause is under way.
    pub async fn begin(&self, order: PauseOrder) -> Result<Option<Pause<'_>>, Error> {
        let registry = &self.listeners.registry;
        let data = &serde_json::to_vec(&order).unwrap_or_default();
        let create = |client: Client| async move {
            match registry.create(&client, &self.path, data, CreateMode::Ephemeral).await {
                // It may be our own, if the reply to an earlier attempt was lost.
                Err(ZkError::NodeExists) => {
                    Ok(client.get_data(self.path.as_str()).await?.0 == *data)
                }
                created => created.map(|_| true),
            }
        };
        Ok(registry.ask(&self.path, create).await?.then_some(Pause { pauses: self, order }))
    }
}

/// A pause that this process has ordered.
#[derive(Debug)]
pub struct Pause<'a> {
    pauses: &'a Pauses,
    order: PauseOrder,
}

impl Pause<'_> {
    /// Asks the observers for the check with this `number`. Returns false if the pause has ended, with the ZooKeeper
    /// session.
    pub async fn ask_for_check(&self, number: u64) -> Result<bool, Error> {
        let Pauses { listeners, path } = self.pauses;
        let data = &serde_json::to_vec(&PauseOrder { check: Some(number), ..self.order })
            .unwrap_or_default();
        let write = |client: Client| async move {
            let (found, stat) = match client.get_data(path.as_str()).await {
                Err(ZkError::NoNode) => return Ok(false),
                found => found?,
            };
            if !serde_json::from_slice(&found)
                .is_ok_and(|it: PauseOrder| it.number == self.order.number)
            {
                return Ok(false);
            }
            client.set_data(path.as_str(), data, Some(stat.version)).await.map(|_| true)
        };
        listeners.registry.ask(path, write).await
    }
}
