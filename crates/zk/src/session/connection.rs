//! One connection to one node, and a client that never makes another.
//!
//! Left to itself, `zookeeper_client` reconnects in silence. The node may then grant another timeout, or hold
//! other data than the watches were set on, and the client shows neither. It also backs off without a cap, and
//! offers no way to stop it. So we run its task ourselves, and only until its connection breaks.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use spawns_core::{Spawn, Task};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use zookeeper_client::{Client, Error, SessionState, StateWatcher};

use crate::sys;

const CLOSE_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(crate) struct Connection {
    pub(crate) client: Client,
    /// Cancelled when the connection breaks or the session ends. The client answers nothing after that.
    pub(crate) lost: CancellationToken,
}

impl Connection {
    /// Takes over the task that `connect` spawns.
    pub(crate) async fn open(
        connect: impl Future<Output = Result<Client, Error>>,
    ) -> Result<Self, Error> {
        let (mut connect, spawned) = (pin!(connect), Spawned::default());
        let client = poll_fn(|cx| {
            let _scope = spawns_core::enter(&spawned);
            connect.as_mut().poll(cx)
        })
        .await?;
        let task = spawned.0.into_inner().ok_or(Error::BadArguments(&"the client has no task"))?;
        let lost = CancellationToken::new();
        let (states, timeout) = (client.state_watcher(), client.session_timeout());
        sys::spawn(run_once(task, states, timeout, lost.clone().drop_guard()));
        Ok(Self { client, lost })
    }

    /// Ends the session. The client has no `close`: it does that once its last clone is gone, and a process that
    /// exits before then leaves its nodes behind for a session timeout.
    pub(crate) async fn close(self) {
        drop(self.client);
        let _ = timeout(CLOSE_WAIT, self.lost.cancelled()).await;
    }
}

#[derive(Default)]
struct Spawned(Mutex<Option<BoxFuture<'static, ()>>>);

impl Spawn for Spawned {
    fn spawn(&self, task: Task) {
        *self.0.lock() = Some(task.future.into());
    }
}

async fn run_once(
    mut task: BoxFuture<'static, ()>,
    states: StateWatcher,
    session_timeout: Duration,
    lost: DropGuard,
) {
    let has_ended = poll_fn(|cx| match task.poll_unpin(cx) {
        Poll::Pending if states.peek_state() == SessionState::Disconnected => Poll::Ready(false),
        polled => polled.map(|()| true),
    })
    .await;
    drop(lost);
    // If the task were dropped, a watcher that is still awaited would panic. Polled after it has given the
    // session up, at 1.4 times the timeout, it fires its watchers and ends without having reconnected.
    if !has_ended {
        sleep(session_timeout * 3 / 2).await;
        task.now_or_never();
    }
}
