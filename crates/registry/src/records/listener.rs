//! What a listener or a connector says about itself, and reading that of a whole service.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use parking_lot::Mutex;
use serde_json::{Value, json};
use zklb_net::{Address, sys};
use zklb_net::{reachable_at, route_to};
use zklb_zk::{Client, ConnectString, Error as ZkError, NodePath, children, read_children};

use crate::error::Error;
use crate::registry::Registry;
use crate::text::excerpt;

pub(crate) const LISTENERS: &str = "listeners";
/// Larger data is not a listener's.
const MAX_BYTES: usize = 4096;

/// What a process that picks among plain servers has bound.
#[derive(Clone, Copy, Debug, Default)]
pub struct ListenerPorts {
    /// Where it takes connections, if it is a listener.
    pub listen: Option<SocketAddr>,
    /// Its admin port.
    pub admin: Option<SocketAddr>,
}

/// One listener or connector, as it is published. Each field may be missing.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct ListenerRecord {
    /// The name of its machine.
    pub host: Option<String>,
    /// Where it takes connections. This can be a wildcard.
    pub listen: Option<Address>,
    /// Its version of zklb.
    pub version: Option<String>,
    /// Where others can reach its admin port.
    pub admin: Option<Address>,
}

impl ListenerRecord {
    /// The record of this process. A listener advertises no host, so it goes by its route to `ensemble`.
    pub(crate) async fn own(ports: ListenerPorts, ensemble: &ConnectString) -> Self {
        let admin = async {
            let bound = ports.admin?;
            reachable_at(bound, &route_to(ensemble.nodes(), true).await?.into())
        };
        Self {
            host: Some(sys::host_name()),
            listen: ports.listen.map(Address::from),
            version: Some(env!("CARGO_PKG_VERSION").into()),
            admin: admin.await,
        }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let Self { host, listen, version, admin } = self;
        let [listen, admin] = [listen, admin].map(|it| it.as_ref().map(Address::to_string));
        let json = json!({ "host": host, "version": version, "listen": listen, "admin": admin });
        json.to_string().into_bytes()
    }

    /// Never fails, since the znode stands for a listener by its mere existence.
    fn decode(data: &[u8]) -> Self {
        let data = Some(data).filter(|data| data.len() <= MAX_BYTES).unwrap_or_default();
        let json: Value = serde_json::from_slice(data).unwrap_or_default();
        let address = |key| json[key].as_str()?.parse::<Address>().ok();
        Self {
            host: json["host"].as_str().map(String::from),
            listen: address("listen"),
            version: json["version"].as_str().map(excerpt),
            admin: address("admin").filter(|admin| !admin.host().is_wildcard()),
        }
    }
}

/// A service's listeners and connectors, read only when asked for.
#[derive(Debug)]
pub struct Listeners {
    registry: Registry,
    path: NodePath,
    /// The records by the name of their znode, whose data never changes, so each is read once.
    known: Mutex<BTreeMap<String, ListenerRecord>>,
}

impl Listeners {
    /// The listeners of `registry`'s service.
    pub fn new(registry: &Registry) -> Self {
        Self {
            registry: registry.clone(),
            path: registry.control_node(LISTENERS),
            known: Mutex::default(),
        }
    }

    /// Reads the listeners that there are now, in order of host.
    pub async fn read(&self) -> Result<Vec<ListenerRecord>, Error> {
        self.registry.ask(&self.path, |client| self.update(client)).await?;
        let mut records = Vec::from_iter(self.known.lock().values().cloned());
        records.sort();
        Ok(records)
    }

    async fn update(&self, client: Client) -> Result<(), ZkError> {
        let mut names = children(&client, &self.path).await?;
        names.sort_unstable();
        self.known.lock().retain(|name, _| names.binary_search(name).is_ok());
        names.retain(|name| !self.known.lock().contains_key(name));
        for (name, result) in read_children(&client, &self.path, &names).await? {
            let record = match result {
                Ok((data, _)) => ListenerRecord::decode(&data),
                Err(ZkError::NoNode) => continue,
                Err(_) => ListenerRecord::default(),
            };
            self.known.lock().insert(name.into(), record);
        }
        Ok(())
    }
}
