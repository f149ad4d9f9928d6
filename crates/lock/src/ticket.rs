//! A ticket is our ephemeral node in a queue. This module tracks it from before the request to create it until it is
//! known to be deleted, so that neither a lost reply nor a dropped future leaves a node behind.

pub(crate) mod handoff;

use std::mem;

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use zklb_log::warn;
use zklb_zk::{Client, CreateMode, Error as ZkError, NodePath, Stat, ZooKeeper, barrier, children};

use crate::context::Context;
use crate::context::orphans::InUse;
use crate::error::Error;
use crate::layout::name::{Kind, Naming, unique_prefix};

/// The folder of a queue, and the path of the lock that the queue belongs to.
#[derive(Clone, Debug)]
pub(crate) struct QueueFolder {
    pub(crate) path: NodePath,
    /// The path that the user named: `path` or its parent.
    pub(crate) top: NodePath,
}

impl QueueFolder {
    /// Creates the folder and its parents. With Curator's naming the lock's own folders are containers, which ZooKeeper
    /// removes when they are empty, so that short-lived locks leave nothing behind. kazoo assumes that a folder which
    /// it has seen stays, so with its naming they are persistent.
    async fn create(&self, client: &Client, naming: Naming) -> Result<(), ZkError> {
        // The deepest folder is tried first, because creating a parent that exists may be forbidden.
        let mut missing = vec![self.path.clone()];
        while let Some(path) = missing.last() {
            let is_container = naming == Naming::Curator && [&self.path, &self.top].contains(&path);
            let mode = if is_container { CreateMode::Container } else { CreateMode::Persistent };
            match client.create(path.as_str(), &[], mode).await {
                Ok(_) | Err(ZkError::NodeExists) => drop(missing.pop()),
                Err(ZkError::NoNode) => missing.push(path.parent().ok_or(ZkError::NoNode)?),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) name: String,
    /// The transaction that created it.
    pub(crate) token: u64,
    pub(crate) session: i64,
}

impl Node {
    fn new(name: String, stat: &Stat) -> Self {
        Self { name, token: stat.czxid as u64, session: stat.ephemeral_owner }
    }
}

/// A node that exists. Dropping this removes it.
#[derive(Debug)]
pub(crate) struct Ticket {
    pub(crate) node: Node,
    removal: Removal,
}

impl Ticket {
    /// Creates exactly one node, however many replies are lost, and lists its folder. If this is
    /// dropped, no node is left.
    pub(crate) async fn take(
        Context { zk, sweeper, naming, .. }: &Context,
        folder: &QueueFolder,
        kind: Kind,
        data: &[u8],
    ) -> Result<(Self, Vec<String>), Error> {
        let prefix = &unique_prefix(*naming, kind, sweeper.owner);
        let mut removal = Removal {
            zk: zk.underlying().clone(),
            runtime: Handle::current(),
            folder: folder.path.clone(),
            target: Target::Nothing,
            hands_off: false,
            in_use: Some(sweeper.mark_in_use(prefix)),
        };
        let attempt = |client: Client| {
            let earlier = mem::replace(&mut removal.target, Target::Prefix(prefix.clone()));
            async move {
                if earlier != Target::Nothing
                    && let Some(node) = find(&client, &folder.path, prefix).await?
                {
                    return Ok((node, None));
                }
                create(&client, folder, *naming, prefix, data).await
            }
        };
        let failed = |error| Error::from_zookeeper(zk, error, &folder.top);
        let (node, listed) = zk.retry(attempt).await.map_err(failed)?;
        removal.target = Target::Name(node.name.clone());
        let list = |client| async move { children(&client, &folder.path).await };
        let listed = match listed {
            Some(listed) => listed,
            None => zk.retry(list).await.map_err(failed)?,
        };
        Ok((Self { node, removal }, listed))
    }

    pub(crate) fn path(&self) -> String {
        format!("{}/{}", self.removal.folder, self.node.name)
    }

    pub(crate) fn folder(&self) -> &NodePath {
        &self.removal.folder
    }

    /// Makes the removal leave a hand-off marker. Call it only for an exclusive node with nobody ahead of it.
    pub(crate) fn hand_off_on_removal(&mut self) {
        self.removal.hands_off = true;
    }

    /// Starts removing the node. That goes on whether or not the handle is awaited.
    pub(crate) fn remove(mut self) -> Option<JoinHandle<Result<(), Error>>> {
        self.removal.start()
    }
}

async fn create(
    client: &Client,
    folder: &QueueFolder,
    naming: Naming,
    prefix: &str,
    data: &[u8],
) -> Result<(Node, Option<Vec<String>>), ZkError> {
    let path = format!("{}/{prefix}", folder.path);
    loop {
        // The two requests travel together, and are answered in order.
        let created = client.create(&path, data, CreateMode::EphemeralSequential);
        let listed = client.list_children(folder.path.as_str());
        match created.await {
            // An empty container may be removed again before our node is created in it, hence the loop.
            Err(ZkError::NoNode) => folder.create(client, naming).await?,
            Err(error) => return Err(error),
            Ok((stat, sequence)) => {
                let name = format!("{prefix}{sequence:010}");
                return Ok((Node::new(name, &stat), listed.await.ok()));
            }
        }
    }
}

/// Finds the node of a create request whose reply never came, if that request took effect.
async fn find(client: &Client, folder: &NodePath, prefix: &str) -> Result<Option<Node>, ZkError> {
    barrier(client).await?;
    let children = children(client, folder).await?;
    let Some(name) = children.into_iter().find(|name| name.starts_with(prefix)) else {
        return Ok(None);
    };
    let stat = client.check_stat(&format!("{folder}/{name}")).await?;
    Ok(stat.map(|stat| Node::new(name, &stat)))
}

#[derive(Debug, PartialEq, Eq)]
enum Target {
    Nothing,
    /// A create has been sent, and not answered.
    Prefix(String),
    Name(String),
}

/// Removes its target when dropped, in a task that outlives the caller and any outage.
#[derive(Debug)]
struct Removal {
    zk: ZooKeeper,
    runtime: Handle,
    folder: NodePath,
    target: Target,
    hands_off: bool,
    in_use: Option<InUse>,
}

impl Removal {
    fn start(&mut self) -> Option<JoinHandle<Result<(), Error>>> {
        let zk = self.zk.clone();
        let folder = self.folder.clone();
        let hands_off = self.hands_off;
        let target = mem::replace(&mut self.target, Target::Nothing);
        if target == Target::Nothing {
            return None;
        }
        let in_use = self.in_use.take();
        let mut removal = Box::pin(async move {
            let _in_use = in_use;
            match zk.retry(|client| remove(client, &folder, &target, hands_off)).await {
                Ok(()) | Err(ZkError::NoNode | ZkError::ClientClosed) => Ok(()),
                Err(error) => {
                    warn!(
                        "cannot remove our node in {folder}: {error}; it stays until the session ends"
                    );
                    Err(Error::from_zookeeper(&zk, error, folder))
                }
            }
        });
        // The first poll sends the request, so that it reaches ZooKeeper before whatever the caller does next.
        let _runtime = self.runtime.enter();
        let early = tokio::task::unconstrained(&mut removal).now_or_never();
        Some(self.runtime.spawn(async move {
            match early {
                Some(outcome) => outcome,
                None => removal.await,
            }
        }))
    }
}

impl Drop for Removal {
    fn drop(&mut self) {
        self.start();
    }
}

async fn remove(
    client: Client,
    folder: &NodePath,
    target: &Target,
    hands_off: bool,
) -> Result<(), ZkError> {
    let name = match target {
        Target::Nothing => None,
        Target::Prefix(prefix) => find(&client, folder, prefix).await?.map(|node| node.name),
        Target::Name(name) => Some(name.clone()),
    };
    let node = format!("{folder}/{}", name.ok_or(ZkError::NoNode)?);
    if hands_off && handoff::release(&client, &node).await.is_ok() {
        return Ok(());
    }
    client.delete(&node, None).await
}
