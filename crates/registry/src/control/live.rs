//! Following one znode, which may not exist.

use std::convert::Infallible;
use std::future::pending;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use zklb_net::sys;
use zklb_zk::{Client, Error, NodePath, Stat, Watch};

use crate::logged_backoff::LoggedBackoff;
use crate::registry::Registry;

/// A znode's data and its metadata, if it exists.
pub(crate) type Found = Option<(Vec<u8>, Stat)>;

/// A value in ZooKeeper, kept up to date. While ZooKeeper is away, it stays as it was.
#[derive(Debug)]
pub struct Live<T> {
    value: watch::Receiver<T>,
    settled: CancellationToken,
    _follower: AbortOnDropHandle<()>,
}

impl<T: Clone + Default + Send + Sync + 'static> Live<T> {
    /// `interpret` sees each new state of the znode, and returns `None` to keep the last value.
    pub(crate) fn follow(
        registry: &Registry,
        path: NodePath,
        interpret: impl FnMut(Found) -> Option<T> + Send + 'static,
    ) -> Self {
        let (sender, value) = watch::channel(T::default());
        let settled = CancellationToken::new();
        let backoff = LoggedBackoff::new(registry, format!("read {path}"));
        let follower =
            Follower { path, interpret, sender, settled: settled.clone(), backoff, seen: None };
        let follower = sys::spawn(follower.run(registry.clone()));
        Self { value, settled, _follower: AbortOnDropHandle::new(follower) }
    }

    /// The latest value.
    pub fn get(&self) -> T {
        self.value.borrow().clone()
    }

    /// A receiver that is told of each new value.
    pub fn changes(&self) -> watch::Receiver<T> {
        self.value.clone()
    }

    /// Waits until ZooKeeper has given the value or refused it.
    pub async fn settled(&self) {
        self.settled.cancelled().await;
    }

    /// Whether ZooKeeper has given the value or refused it.
    pub fn is_settled(&self) -> bool {
        self.settled.is_cancelled()
    }

    /// Waits for a value that this has not yet returned. Safe to cancel.
    pub async fn next(&mut self) -> T {
        if self.value.changed().await.is_err() {
            return pending().await;
        }
        self.value.borrow_and_update().clone()
    }
}

struct Follower<T, I> {
    path: NodePath,
    interpret: I,
    sender: watch::Sender<T>,
    settled: CancellationToken,
    backoff: LoggedBackoff,
    /// The transaction that wrote the state last interpreted, and its time. The time is needed because transaction
    /// numbers repeat after a restore.
    seen: Option<(i64, i64)>,
}

impl<T, I: FnMut(Found) -> Option<T>> Follower<T, I> {
    async fn run(mut self, registry: Registry) {
        loop {
            let error = registry.while_connected(|client| self.follow(client)).await;
            if !error.is_transient() {
                self.settled.cancel();
            }
            self.backoff.wait_after(error).await;
        }
    }

    async fn follow(&mut self, client: Client) -> Result<Infallible, Error> {
        loop {
            let (found, watcher) = read_and_watch(&client, &self.path).await?;
            let written = Some(found.as_ref().map_or((0, 0), |(_, stat)| (stat.mzxid, stat.mtime)));
            if std::mem::replace(&mut self.seen, written) != written
                && let Some(value) = (self.interpret)(found)
            {
                self.sender.send_replace(value);
            }
            self.settled.cancel();
            self.backoff.reset();
            watcher.changed().await;
        }
    }
}

async fn read_and_watch(client: &Client, path: &NodePath) -> Result<(Found, Watch), Error> {
    loop {
        if let (None, watcher) = client.check_and_watch_stat(path.as_str()).await? {
            return Ok((None, watcher));
        }
        match client.get_and_watch_data(path.as_str()).await {
            Err(Error::NoNode) => {}
            read => return read.map(|(data, stat, watcher)| (Some((data, stat)), watcher)),
        }
    }
}
