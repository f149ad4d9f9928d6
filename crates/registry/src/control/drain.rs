//! Orders to drain a server, which are znodes in the service's control folder. An ordinary order names a server's id,
//! which is new at each start, so a restart ends it. A *kept* order names the server's address, with its host if that
//! address is on loopback, and lasts until it is withdrawn. Giving any order also deletes the ordinary ones that are
//! over 24 hours old and whose servers are no longer listed.

use std::time::Duration;

use serde_json::{Value, json};
use zklb_net::{Address, Host};
use zklb_zk::{Client, CreateMode, Error as ZkError, NodePath, children};

use crate::control::live::Live;
use crate::error::Error;
use crate::records::record::Record;
use crate::records::snapshot::Entry;
use crate::registry::Registry;
use crate::settings::value::pace;

const BY_ID: &str = "drain";
/// Kept orders have a folder of their own, because a sweep takes every name in [`BY_ID`] for a server's id.
const KEPT: &str = "kept-drain";
/// How long an order to an unlisted server stays, since that server may only be cut off from ZooKeeper.
const SWEEP_AFTER: Duration = Duration::from_hours(24);

/// Tells a server to admit nobody, and to move its sessions away.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DrainOrder {
    /// The sessions to move in a second. The default is the server's rebalancing rate.
    pub rate: Option<f64>,
    /// A number that the server publishes as [`Record::checked`] once its program has passed a health check that began
    /// after this order was read. Only a rollout sets it.
    pub check: Option<u64>,
}

impl DrainOrder {
    /// An order to drain at `rate`.
    pub fn new(rate: Option<f64>) -> Self {
        Self { rate, check: None }
    }

    /// The same order, which also asks for the [check](Self::check) with this `number`.
    pub fn with_check(self, number: u64) -> Self {
        Self { check: Some(number), ..self }
    }

    fn encode(self) -> Value {
        let mut json = json!({ "rate": self.rate });
        self.check.inspect(|number| json["check"] = (*number).into());
        json
    }

    /// Reads an order. This never fails, because the znode's existence is the order, whatever its data.
    fn decode(data: &[u8]) -> Self {
        let json: Value = serde_json::from_slice(data).unwrap_or_default();
        Self { rate: pace(&json["rate"].to_string()).ok(), check: json["check"].as_u64() }
    }
}

/// An order that outlasts restarts. It records the names of its server, so that an operator can find it while that
/// server is away.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeptOrder {
    /// The advertised address that it applies to.
    pub address: Address,
    /// The host whose loopback that address is on. Without one, the order applies on every host.
    pub host: Option<Host>,
    /// The id of the server that was there when it was given, which has an order of its own.
    pub id: Option<String>,
    /// The program behind that server, if it was a forwarder.
    pub program: Option<Address>,
    /// Whether a rollout has given the order, and not an operator.
    pub is_of_rollout: bool,
}

impl KeptOrder {
    /// An operator's order for the address of `server`.
    pub fn for_server(Entry { id, record, .. }: &Entry) -> Self {
        Self {
            address: record.address.clone(),
            host: host_of(record).cloned(),
            id: Some(id.clone()),
            program: record.program.clone(),
            is_of_rollout: false,
        }
    }

    /// Reads the kept orders of `registry`'s service, in order of address.
    pub async fn list(registry: &Registry) -> Result<Vec<Self>, Error> {
        let folder = &registry.control_node(KEPT);
        let read = |client: Client| async move {
            let mut orders = Vec::new();
            for name in children(&client, folder).await? {
                let Some((address, host)) = parse_kept_name(&name) else { continue };
                match client.get_data(&format!("{folder}/{name}")).await {
                    Err(ZkError::NoNode) => {}
                    found => orders.push(Self::decode(address, host, &found?.0)),
                }
            }
            orders.sort_by(|a, b| (&a.address, &a.host).cmp(&(&b.address, &b.host)));
            Ok(orders)
        };
        registry.ask(folder, read).await
    }

    /// Whether this order applies to the server of `record`.
    pub fn applies_to(&self, record: &Record) -> bool {
        self.address == record.address
            && (self.host.is_none() || self.host.as_ref() == host_of(record))
    }

    /// Withdraws this order, and also the ordinary one that was given with it, since an unlisted server may still be
    /// running.
    pub async fn withdraw(&self, registry: &Registry) -> Result<(), Error> {
        // The ordinary order is withdrawn first, because after a failure it can be found again only through the kept
        // one.
        if let Some(by_id) = self.id.as_ref().and_then(|id| Drain::of(registry, id).ok()) {
            by_id.withdraw().await?;
        }
        Drain::kept(registry, &self.address, self.host.as_ref()).withdraw().await.map(drop)
    }

    fn decode(address: Address, host: Option<Host>, data: &[u8]) -> Self {
        let json: Value = serde_json::from_slice(data).unwrap_or_default();
        let program = json["program"].as_str().and_then(|program| program.parse().ok());
        let id = json["id"].as_str().map(String::from);
        Self { address, host, id, program, is_of_rollout: json["rollout"] == true }
    }
}

fn host_of(record: &Record) -> Option<&Host> {
    record.loopback.as_ref().map(|loopback| &loopback.host)
}

/// The name of a kept order's znode: `ADDRESS`, or `ADDRESS@HOST`.
fn kept_name(address: &Address, host: Option<&Host>) -> String {
    host.map_or_else(|| address.to_string(), |host| format!("{address}@{host}"))
}

fn parse_kept_name(name: &str) -> Option<(Address, Option<Host>)> {
    let (address, host) = match name.split_once('@') {
        Some((address, host)) => (address.parse().ok()?, Some(host.parse().ok()?)),
        None => (name.parse().ok()?, None),
    };
    // A name that is not spelled as servers spell it is no order, since no server watches it.
    (kept_name(&address, host.as_ref()) == name).then_some((address, host))
}

/// The znode that holds one server's drain order, whether or not it exists.
#[derive(Debug)]
pub struct Drain {
    registry: Registry,
    path: NodePath,
}

impl Drain {
    /// The znode for the ordinary order to the server whose record is called `id`.
    pub fn of(registry: &Registry, id: &str) -> Result<Self, zklb_net::ParseError> {
        Ok(Self { registry: registry.clone(), path: registry.control_node(BY_ID).child(id)? })
    }

    /// The znode for the kept order to whichever server advertises `address` on `host`, or on any host if that is
    /// `None`.
    pub fn kept(registry: &Registry, address: &Address, host: Option<&Host>) -> Self {
        // Every address is a valid name for a znode.
        let path = registry.control_node(KEPT).child(&kept_name(address, host)).unwrap_or_default();
        Self { registry: registry.clone(), path }
    }

    /// Follows the order in the background. Needs a tokio runtime.
    pub fn follow(&self) -> Live<Option<DrainOrder>> {
        let interpret =
            |found: Option<(Vec<u8>, _)>| Some(found.map(|(data, _)| DrainOrder::decode(&data)));
        Live::follow(&self.registry, self.path.clone(), interpret)
    }

    /// Gives the order, or changes it. Also clears away old ones that crashed servers have left.
    pub async fn order(&self, order: DrainOrder) -> Result<(), Error> {
        self.write(&order.encode()).await
    }

    /// Gives `order` as a kept one for the address, and as an ordinary one to the server that has the id.
    pub async fn keep(
        registry: &Registry,
        kept: &KeptOrder,
        order: DrainOrder,
    ) -> Result<(), Error> {
        let mut json = order.encode();
        json["id"] = json!(kept.id);
        json["program"] = json!(kept.program.as_ref().map(Address::to_string));
        if kept.is_of_rollout {
            json["rollout"] = true.into();
        }
        Self::kept(registry, &kept.address, kept.host.as_ref()).write(&json).await?;
        match kept.id.as_ref().and_then(|id| Self::of(registry, id).ok()) {
            Some(by_id) => by_id.order(order).await,
            None => Ok(()),
        }
    }

    async fn write(&self, order: &Value) -> Result<(), Error> {
        let data = &order.to_string().into_bytes();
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

    /// Deletes the old orders to servers that are no longer listed. `now` is by ZooKeeper's clock, as the orders' times
    /// are.
    async fn sweep(&self, client: &Client, now: Duration) -> Result<(), ZkError> {
        let listed = children(client, &self.registry.folder()).await?;
        let folder = self.registry.control_node(BY_ID);
        for id in children(client, &folder).await?.iter().filter(|id| !listed.contains(id)) {
            let path = format!("{folder}/{id}");
            if let Some(stat) = client.check_stat(&path).await?
                && Duration::from_millis(stat.mtime.unsigned_abs()) + SWEEP_AFTER < now
            {
                client.delete(&path, Some(stat.version)).await?;
            }
        }
        Ok(())
    }
}
