//! Which server owns each key of a service.
//!
//! | Znode in the control folder | Kind | Holds |
//! |---|---|---|
//! | `key-owners/<owner>` | Ephemeral | A server's address. An owner whose znode has gone never comes back. |
//! | `keys/<key>` | Persistent | The key's owner, and the digest of its claim. The transaction that wrote it is the fencing token. |
//! | `key-claims/<owner>/<key>@<digest>` | Persistent | Nothing. Its name is never used twice. |
//!
//! A key is free if its znode is missing, or its owner's is. Every change of owner is one transaction that also deletes
//! the previous claim, so it fails if anybody else has come first. A version could not ensure that, because it starts
//! again at 0 when a key is given up and taken anew.
//!
//! The keys are not ephemeral, because ZooKeeper ends a session in one transaction that names all its znodes. Past 1 MB,
//! which is some 20,000 keys, that transaction breaks the ensemble. So live owners [`sweep`] up after dead ones.

pub(crate) mod name;
pub(crate) mod owner;
mod sweep;

use serde::{Deserialize, Serialize};
use zklb_net::Address;
use zklb_zk::{Client, Error as ZkError, NodePath};

use self::name::KeyName;
use crate::error::Error;
use crate::registry::Registry;
use crate::service::Service;

/// The keys of one service.
#[derive(Clone, Debug)]
pub struct Keys {
    registry: Registry,
    keys: NodePath,
    owners: NodePath,
    claims: NodePath,
}

/// The content of a key's znode.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
struct Holder {
    owner: String,
    claim: String,
}

/// A key as it has just been read.
enum Standing {
    /// It may still have the znode of an owner that has gone.
    Free(Option<Holder>),
    Owned(Holder, Address),
}

impl Keys {
    /// For reading who owns a key.
    pub fn new(registry: &Registry) -> Self {
        Self {
            keys: registry.control_node("keys"),
            owners: registry.control_node("key-owners"),
            claims: registry.control_node("key-claims"),
            registry: registry.clone(),
        }
    }

    /// For owning keys. It opens a session with a lease, and so needs a tokio runtime.
    pub fn open_leased(service: Service) -> Self {
        Self::new(&Registry::open_leased(service))
    }

    /// The address of the key's owner, if it has one.
    pub async fn owner_of(&self, key: &KeyName) -> Result<Option<Address>, Error> {
        let read = self.registry.ask(&self.keys, async |client| self.read(&client, key).await);
        Ok(match read.await? {
            Standing::Free(_) => None,
            Standing::Owned(_, address) => Some(address),
        })
    }

    /// Whether ZooKeeper is connected now.
    pub fn is_connected(&self) -> bool {
        self.registry.is_connected()
    }

    /// Ends the session, which frees any keys that are still owned.
    pub async fn close(&self) {
        self.registry.close().await;
    }

    /// Like [`Self::close`], in the background.
    pub fn begin_close(&self) {
        self.registry.zookeeper().begin_close();
    }

    /// Both reads go to one node. An owner's znode is older than its keys, so even a node that lags shows it missing
    /// only if it has gone.
    async fn read(&self, client: &Client, key: &KeyName) -> Result<Standing, ZkError> {
        let path = self.key_path(key.znode());
        let Some(data) = data_if_any(client, &path).await? else { return Ok(Standing::Free(None)) };
        let holder: Holder = serde_json::from_slice(&data).map_err(|_| malformed(&path))?;
        let path = self.owner_path(&holder.owner);
        let Some(data) = data_if_any(client, &path).await? else {
            return Ok(Standing::Free(Some(holder)));
        };
        let address = str::from_utf8(&data).ok().and_then(|text| text.parse().ok());
        Ok(Standing::Owned(holder, address.ok_or_else(|| malformed(&path))?))
    }

    fn key_path(&self, znode: &str) -> String {
        format!("{}/{znode}", self.keys)
    }

    fn owner_path(&self, owner: &str) -> String {
        format!("{}/{owner}", self.owners)
    }

    fn claims_path(&self, owner: &str) -> String {
        format!("{}/{owner}", self.claims)
    }

    fn claim_path(&self, key: &KeyName, Holder { owner, claim }: &Holder) -> String {
        format!("{}/{}@{claim}", self.claims_path(owner), key.znode())
    }
}

async fn data_if_any(client: &Client, path: &str) -> Result<Option<Vec<u8>>, ZkError> {
    match client.get_data(path).await {
        Ok((data, _)) => Ok(Some(data)),
        Err(ZkError::NoNode) => Ok(None),
        Err(error) => Err(error),
    }
}

fn malformed(path: &str) -> ZkError {
    ZkError::Other(format!("{path} was not written by zklb"))
}
