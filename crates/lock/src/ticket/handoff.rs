//! Handing a lock to the next waiter without making it list the queue again.
//!
//! When the node ahead disappears, a waiter cannot tell a release from a waiter that gave up, so it has to list the
//! queue again while the lock stands idle. An exclusive holder of ours saves it that round trip: the transaction that
//! deletes its node also creates and deletes a *marker*, a node that nobody else ever makes. A waiter that sees the
//! marker's creation knows that nobody is ahead of it any more.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};
use zklb_zk::{Client, CreateMode, Error as ZkError, Event, Operation};

/// How long after listing the queue a waiter trusts a marker. The marker does not show that the waiter's own node still
/// exists, nor which contenders have come since.
const TRUSTED_FOR: Duration = Duration::from_millis(100);

/// The suffix is fixed, because waiters and holders of different releases share queues.
fn marker_of(node: &str) -> String {
    format!("{node}.baton")
}

/// Deletes `node`, which is at the front of its queue, and signals that with a marker.
pub(crate) async fn release(client: &Client, node: &str) -> Result<(), ZkError> {
    let marker = marker_of(node);
    let create = Operation::Create(&marker, &[], CreateMode::Ephemeral);
    Ok(client.multi(&[create, Operation::Delete(&marker), Operation::Delete(node)]).await?)
}

/// Waits until `node` changes or is gone. Returns true if it has left its hand-off marker.
pub(crate) async fn wait(client: &Client, node: &str, listed_at: Instant) -> Result<bool, ZkError> {
    let marker = client.check_and_watch_stat(&marker_of(node));
    let ahead = client.get_and_watch_data(node);
    let ((_, marker), (_, _, ahead)) = tokio::try_join!(marker, ahead)?;
    let mut changed = pin!(ahead.changed());
    if timeout_at(listed_at + TRUSTED_FOR, &mut changed).await.is_err() {
        drop(marker);
        changed.await;
        return Ok(false);
    }
    // ZooKeeper reports the events of a transaction in order, so any marker is here by now.
    let passed = marker.changed().now_or_never() == Some(Event::Created);
    Ok(passed && listed_at.elapsed() < TRUSTED_FOR)
}
