//! One connection to one node, and a client that never makes another.
//!
//! Left to itself, `zookeeper_client` reconnects in silence. The node may then grant another timeout, or hold
//! other data than the watches were set on, and the client shows neither. It also backs off without a cap, and
//! offers no way to stop it. So we run its task ourselves, and only until its connection breaks.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use spawns_core::{Spawn, Task};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use zookeeper_client::{Client, Error, SessionState, StateWatcher};

use zklb_net::sys;

const CLOSE_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Connection {
    pub(crate) client: Client,
    /// Cancelled when the connection breaks or the session ends. The client answers nothing after that.
    pub(crate) lost: CancellationToken,
    /// Keeps the client's task once it is no longer run, because dropping it makes an awaited watcher panic.
    _task: Arc<TaskSlot>,
}

impl Connection {
    /// Takes over the task that `connect` spawns.
    pub(crate) async fn open(
        connect: impl Future<Output = Result<Client, Error>>,
    ) -> Result<Self, Error> {
        let mut connect = pin!(connect);
        let task = Arc::<TaskSlot>::default();
        let client = poll_fn(|cx| {
            let _scope = spawns_core::enter(&*task);
            connect.as_mut().poll(cx)
        })
        .await?;
        let lost = CancellationToken::new();
        sys::spawn(run_once(task.clone(), client.state_watcher(), lost.clone().drop_guard()));
        Ok(Self { client, lost, _task: task })
    }

    /// Ends the session. The client has no `close`: it does that once its last clone is gone, and a process that
    /// exits before then leaves its nodes behind for a session timeout.
    pub(crate) async fn close(self) {
        drop(self.client);
        let _ = timeout(CLOSE_WAIT, self.lost.cancelled()).await;
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.client.fmt(f)
    }
}

#[derive(Default)]
struct TaskSlot(Mutex<Option<BoxFuture<'static, ()>>>);

impl Spawn for TaskSlot {
    fn spawn(&self, task: Task) {
        *self.0.lock() = Some(task.future.into());
    }
}

async fn run_once(slot: Arc<TaskSlot>, states: StateWatcher, _lost: DropGuard) {
    poll_fn(|cx| match slot.0.lock().as_mut().map(|task| task.poll_unpin(cx)) {
        Some(Poll::Pending) if states.peek_state() != SessionState::Disconnected => Poll::Pending,
        _ => Poll::Ready(()),
    })
    .await;
}
