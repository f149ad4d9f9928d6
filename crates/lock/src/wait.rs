//! Waiting for ZooKeeper, for a timeout, and for a node to change.

use std::future::pending;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use zklb_zk::{Client, Error as ZkError, ZooKeeper};

use crate::error::Error;

/// Runs `work`, and bounds its waits for ZooKeeper, as opposed to those for other contenders.
///
/// With a `max_wait`, ZooKeeper gets a third of a session timeout on top of that. Without one, ZooKeeper must be
/// reachable within a session timeout, and `work` then waits through any later outage.
pub(crate) async fn while_reachable<T>(
    zk: &ZooKeeper,
    max_wait: Option<Duration>,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let unreachable = |_| Error::unreachable(zk);
    let Some(max_wait) = max_wait else {
        let connected = timeout(zk.session_timeout(), zk.retry(|_| async { Ok(()) }));
        connected.await.map_err(unreachable)?.map_err(|_| Error::Closed)?;
        return work.await;
    };
    timeout(max_wait.saturating_add(zk.session_timeout() / 3), work).await.map_err(unreachable)?
}

/// A future that completes `max_wait` after this call, or never if that is `None`.
pub(crate) fn timer(max_wait: Option<Duration>) -> impl Future<Output = ()> {
    let sleep = max_wait.map(sleep);
    async {
        match sleep {
            Some(sleep) => sleep.await,
            None => pending().await,
        }
    }
}

/// Waits until the node at `path` changes or is deleted. Fails with `NoNode` if it has gone already.
pub(crate) async fn change_of(client: &Client, path: &str) -> Result<(), ZkError> {
    // Unlike a watch on the node's existence, a read leaves no watch behind if the node is missing.
    let (_, _, watcher) = client.get_and_watch_data(path).await?;
    watcher.changed().await;
    Ok(())
}
