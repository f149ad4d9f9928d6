//! Keeping a busy part of a task from having the other parts polled.

use futures_util::stream::{FuturesUnordered, StreamExt};

/// Runs `future` within its caller's task, but polls it only when it has been woken itself. The accept loop wakes that
/// task twice for each connection.
pub(crate) async fn with_own_waker<T>(future: impl Future<Output = T>) -> T {
    FuturesUnordered::from_iter([future]).select_next_some().await
}
