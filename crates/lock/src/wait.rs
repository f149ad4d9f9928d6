//! Waiting for ZooKeeper, for a timeout, and for a node to change.

use std::future::pending;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use zklb_zk::{Client, Error as ZkError, ZooKeeper};

use crate::error::Error;

/// Bounds the waits for ZooKeeper, as opposed to those for other contenders.
///
/// With patience, ZooKeeper gets a third of a session timeout on top. Without, it must be there
/// within a session timeout, and `work` then sits out any outage.
pub(crate) async fn while_reachable<T>(
    zk: &ZooKeeper,
    patience: Option<Duration>,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let unreachable = |_| Error::unreachable(zk);
    let Some(patience) = patience else {
        let connected = timeout(zk.session_timeout(), zk.retry(|_| async { Ok(()) }));
        connected.await.map_err(unreachable)?.map_err(|_| Error::Closed)?;
        return work.await;
    };
    timeout(patience.saturating_add(zk.session_timeout() / 3), work).await.map_err(unreachable)?
}

/// Completes `patience` after this call.
pub(crate) fn run_out(patience: Option<Duration>) -> impl Future<Output = ()> {
    let timer = patience.map(sleep);
    async {
        match timer {
            Some(timer) => timer.await,
            None => pending().await,
        }
    }
}

/// Waits until the node at `path` changes or is deleted. Fails with `NoNode` if it has gone already.
pub(crate) async fn change_of(client: &Client, path: &str) -> Result<(), ZkError> {
    // Unlike a watch on existence, this leaves none behind on a missing node.
    let (_, _, watcher) = client.get_and_watch_data(path).await?;
    watcher.changed().await;
    Ok(())
}
