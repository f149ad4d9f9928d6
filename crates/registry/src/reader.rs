//! The task behind a [`Directory`](crate::Directory).

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use zklb_zk::watch_children;
use zklb_zk::zookeeper_client::{Client, Error};

use crate::directory::{Channels, Currency};
use crate::folder::Folder;
use crate::setbacks::Setbacks;

/// Joins and leaves that come faster than this are listed together.
const LIST_GAP: Duration = Duration::from_millis(20);

pub(crate) struct Reader {
    pub(crate) folder: Folder,
    pub(crate) channels: Arc<Channels>,
}

impl Reader {
    pub(crate) async fn run(self) {
        let registry = &self.folder.registry;
        let mut setbacks = Setbacks::new(registry, format!("read {}", self.folder.path));
        registry.audit().await;
        loop {
            let error = registry
                .while_connected(
                    self.follow(&registry.zookeeper().connected().await, &mut setbacks),
                )
                .await;
            self.channels.currency.lock().lapse();
            setbacks.endure(error).await;
        }
    }

    async fn follow(&self, client: &Client, setbacks: &mut Setbacks) -> Result<Infallible, Error> {
        let mut wanted = self.channels.wanted.subscribe();
        loop {
            let listed_at = Instant::now();
            let (children, watcher) = watch_children(client, &self.folder.path).await?;
            self.read(client, &children).await?;
            *self.channels.currency.lock() = Currency::Watched;
            self.channels.listed.send_replace(());
            setbacks.clear();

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
        self.channels.snapshot.send_replace(Arc::new(snapshot));
        self.channels.wanted.send_replace(None);
        Ok(())
    }
}
