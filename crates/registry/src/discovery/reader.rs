//! The task behind a [`Directory`](crate::Directory).

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use zklb_zk::watch_children;
use zklb_zk::zookeeper_client::{Client, Error};

use crate::backoff::Backoff;
use crate::discovery::state::{DirectoryState, Freshness};
use crate::records::folder::Folder;

/// Joins and leaves that come faster than this are listed together.
const LIST_GAP: Duration = Duration::from_millis(20);

pub(crate) struct Reader {
    pub(crate) folder: Folder,
    pub(crate) state: Arc<DirectoryState>,
}

impl Reader {
    pub(crate) async fn run(self) {
        let registry = &self.folder.registry;
        let mut backoff = Backoff::new(registry, format!("read {}", self.folder.path));
        registry.audit().await;
        loop {
            let error = registry
                .while_connected(self.follow(&registry.zookeeper().connected().await, &mut backoff))
                .await;
            self.state.freshness.lock().lapse();
            backoff.wait_after(error).await;
        }
    }

    async fn follow(&self, client: &Client, backoff: &mut Backoff) -> Result<Infallible, Error> {
        let mut wanted = self.state.wanted.subscribe();
        loop {
            let listed_at = Instant::now();
            let (children, watcher) = watch_children(client, &self.folder.path).await?;
            self.read(client, &children).await?;
            *self.state.freshness.lock() = Freshness::Watched;
            self.state.listed.send_replace(());
            backoff.clear();

            // `changed` consumes the watcher, so one future has to last through all the reads.
            let mut changed = pin!(watcher.changed());
            loop {
                tokio::select! {
                    biased;
                    _ = &mut changed => break,
                    () = async { drop(wanted.wait_for(Option::is_some).await) } => {
                        self.read(client, &children).await?;
                    }
                }
            }
            sleep_until(listed_at + LIST_GAP).await;
        }
    }

    async fn read(&self, client: &Client, children: &[String]) -> Result<(), Error> {
        let snapshot = self.folder.read_children(client, children).await?;
        self.state.snapshot.send_replace(Arc::new(snapshot));
        self.state.wanted.send_replace(None);
        Ok(())
    }
}
