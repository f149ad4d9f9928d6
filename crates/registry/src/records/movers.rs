//! The listeners that carry out a [`Shed`](crate::Shed), and what they report back.
//!
//! Each such mover keeps one ephemeral znode in the service's folder `movers`. The kernel tells an observer how many
//! connections its program has, but not which of them have been asked to leave. Only the movers know that.

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use zklb_zk::{Client, watch_children};

use crate::error::Error;
use crate::logged_backoff::LoggedBackoff;
use crate::records::members::Members;
use crate::records::work::MeasuredWork;
use crate::registry::Registry;

const MOVERS: &str = "movers";

/// What one mover says in its znode.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct MoverReport {
    /// The zone whose servers the mover prefers.
    pub zone: Option<String>,
    /// Whether it could move a connection from a database's primary to a replica, for balance.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub mixes_roles: bool,
    /// The servers that it has lately asked connections to leave, or on which such connections are still open.
    pub servers: Vec<Departures>,
    /// What it has measured for the servers that are balanced by work.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub work: Vec<MeasuredWork>,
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
pub struct Movers(Members);

impl Movers {
    /// The movers of `registry`'s service.
    pub fn new(registry: &Registry) -> Self {
        Self(Members::new(registry, MOVERS))
    }

    /// Makes this process a mover and keeps its latest report published, until the registry is closed.
    pub async fn join(self, reports: watch::Receiver<MoverReport>) {
        self.0.join(reports).await;
    }

    /// Waits until the service has a mover. That costs ZooKeeper one watch, and no reads.
    pub async fn wait_for_any(&self) {
        let Members { registry, folder } = &self.0;
        let wait = async |client: Client| loop {
            let (names, watcher) = watch_children(&client, folder).await?;
            if !names.is_empty() {
                return Ok(());
            }
            watcher.changed().await;
        };
        let mut backoff = LoggedBackoff::new(registry, format!("read {folder}"));
        while let Err(error) = registry.zookeeper().retry(wait).await {
            backoff.wait_after(error).await;
        }
    }

    /// Reads the report of every mover. One that cannot be read or understood reads as empty.
    pub async fn read(&self) -> Result<Vec<MoverReport>, Error> {
        self.0.read().await
    }
}
