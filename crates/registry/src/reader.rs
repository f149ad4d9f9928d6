//! The task behind a [`Directory`](crate::Directory).

use std::collections::HashSet;
use std::convert::Infallible;
use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;
use zklb_zk::zookeeper_client::{Client, Error, MultiReadResult};
use zklb_zk::{NodePath, ZooKeeper, is_transient, pauses, watch_children};

use crate::directory::Channels;
use crate::record::Record;
use crate::snapshot::{Entry, Snapshot};

/// A request over about 1 MB drops the connection.
const READS_PER_REQUEST: usize = 500;
/// Joins and leaves that come faster than this are listed together.
const LIST_GAP: Duration = Duration::from_millis(20);

pub(crate) struct Reader {
    folder: NodePath,
    max_record: usize,
    channels: Arc<Channels>,
    /// The children that have had their one warning.
    skipped: HashSet<String>,
}

impl Reader {
    pub(crate) fn new(folder: NodePath, max_record: usize, channels: Arc<Channels>) -> Self {
        Self { folder, max_record, channels, skipped: HashSet::new() }
    }

    pub(crate) async fn run(mut self, zk: ZooKeeper) {
        let (mut pause, mut reported) = (pauses(), None);
        loop {
            let listed = self.channels.listed.subscribe();
            let Err(error) = self.follow(&zk.connected().await).await;
            if listed.has_changed().unwrap_or(false) {
                (pause, reported) = (pauses(), None);
            }
            if !is_transient(&error) && reported.as_ref() != Some(&error) {
                warn!("cannot read {}: {error}; still trying", self.folder);
                reported = Some(error);
            }
            sleep(pause()).await;
        }
    }

    async fn follow(&mut self, client: &Client) -> Result<Infallible, Error> {
        let mut wanted = self.channels.wanted.subscribe();
        loop {
            let listed_at = Instant::now();
            let (children, watcher) = watch_children(client, &self.folder).await?;
            let children = HashSet::from_iter(children);
            self.skipped.retain(|id| children.contains(id));
            self.read(client, &children).await?;
            self.channels.listed.send_replace(());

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

    async fn read(&mut self, client: &Client, children: &HashSet<String>) -> Result<(), Error> {
        let mut entries = Vec::with_capacity(children.len());
        for batch in Vec::from_iter(children).chunks(READS_PER_REQUEST) {
            let (mut request, mut asked) = (client.new_multi_reader(), Vec::new());
            for &id in batch {
                match request.add_get_data(&format!("{}/{id}", self.folder)) {
                    Ok(()) => asked.push(id),
                    Err(error) => self.skip(id, error),
                }
            }
            let results = request.commit().await?;
            entries.extend(asked.into_iter().zip(results).filter_map(|(id, r)| self.entry(id, r)));
        }
        self.channels.snapshot.send_replace(Arc::new(Snapshot::new(entries, Instant::now())));
        self.channels.wanted.send_replace(None);
        Ok(())
    }

    fn entry(&mut self, id: &str, result: MultiReadResult) -> Option<Entry> {
        match result {
            MultiReadResult::Data { data, stat } => match Record::decode(&data, self.max_record) {
                Ok(record) => {
                    return Some(Entry { id: id.into(), created: stat.czxid as u64, record });
                }
                Err(error) => self.skip(id, error),
            },
            MultiReadResult::Error { err } if err != Error::NoNode => self.skip(id, err),
            _ => {}
        }
        None
    }

    fn skip(&mut self, id: &str, why: impl Display) {
        if self.skipped.insert(id.into()) {
            warn!("skipping {id:?} in {}: {why}", self.folder);
        }
    }
}
