//! Removing orphans: nodes of ours that the session owns, but that no ticket tracks.
//!
//! An ensemble that is restored from a copy of its data brings back nodes that we have deleted. They would keep
//! everyone waiting, us too, for as long as the session lasts.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use zklb_log::warn;
use zklb_net::sys;
use zklb_zk::{Client, Error as ZkError, ZooKeeper};

use crate::layout::name::Owner;

/// The unique name prefixes of the tickets that exist.
type Prefixes = Arc<Mutex<BTreeSet<String>>>;

/// Looks for orphans after every reconnect, until it is dropped.
#[derive(Debug)]
pub(crate) struct Sweeper {
    pub(crate) owner: Owner,
    in_use: Prefixes,
    _task: AbortOnDropHandle<()>,
}

/// Keeps the node with one prefix from being swept, until it is dropped.
#[derive(Debug)]
pub(crate) struct InUse {
    sweeper: Arc<Sweeper>,
    prefix: String,
}

impl Sweeper {
    pub(crate) fn start(zk: &ZooKeeper) -> Arc<Self> {
        let owner = Owner::new();
        let in_use = Prefixes::default();
        let task = sys::spawn(run(zk.clone(), owner, in_use.clone()));
        Arc::new(Self { owner, in_use, _task: AbortOnDropHandle::new(task) })
    }

    /// Removes all our nodes, in use or not, if `zk` is a share of a session that would otherwise keep them.
    pub(crate) fn clear(&self, zk: &ZooKeeper) {
        let owner = self.owner;
        zk.clean_up(async move |session| {
            let _ = session.retry(|client| remove(client, move |name| owner.owns(name))).await;
        });
    }

    /// Protects the node with `prefix` from sweeps. Call it before the request to create that node is sent.
    pub(crate) fn mark_in_use(self: &Arc<Self>, prefix: &str) -> InUse {
        self.in_use.lock().insert(prefix.into());
        InUse { sweeper: self.clone(), prefix: prefix.into() }
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.sweeper.in_use.lock().remove(&self.prefix);
    }
}

async fn run(zk: ZooKeeper, owner: Owner, in_use: Prefixes) {
    let in_use = &in_use;
    let mut is_first = true;
    let sweep_and_wait = |client| {
        let is_resumed = !std::mem::take(&mut is_first);
        async move {
            if is_resumed {
                sweep(client, owner, in_use).await?;
            }
            std::future::pending::<Result<(), _>>().await
        }
    };
    let _ = zk.retry(sweep_and_wait).await;
}

async fn sweep(client: Client, owner: Owner, in_use: &Prefixes) -> Result<(), ZkError> {
    let is_orphan = |name: &str| {
        let in_use = in_use.lock();
        let prefix = in_use.range(..name.to_owned()).next_back();
        owner.owns(name) && !prefix.is_some_and(|it| name.starts_with(it))
    };
    for path in remove(client, is_orphan).await? {
        warn!("removed {path}, a node of ours that nobody was using");
    }
    Ok(())
}

/// Deletes the session's nodes whose names satisfy `should_delete`, and returns their paths. It fails only with a
/// transient error, and logs any other.
async fn remove(
    client: Client,
    should_delete: impl Fn(&str) -> bool,
) -> Result<Vec<String>, ZkError> {
    let remove_all = async {
        let mut removed = Vec::new();
        for path in client.list_ephemerals().await? {
            if should_delete(path.rsplit('/').next().unwrap_or_default()) {
                match client.delete(&path, None).await {
                    Ok(()) => removed.push(path),
                    Err(ZkError::NoNode) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(removed)
    };
    remove_all.await.or_else(|error| {
        if error.is_transient() {
            return Err(error);
        }
        warn!("cannot clear away unused nodes of ours: {error}");
        Ok(Vec::new())
    })
}
