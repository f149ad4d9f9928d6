//! The task behind a [`Directory`](crate::Directory).

use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::{Instant, sleep_until};
use zklb_balance::Sampler;
use zklb_zk::{Client, Error, watch_children};

use crate::discovery::state::{DirectoryState, Freshness};
use crate::logged_backoff::LoggedBackoff;
use crate::records::folder::Folder;
use crate::records::record::Protocol;
use crate::records::sample::read_sample;
use crate::records::snapshot::{Entry, Snapshot};

/// The least time between two listings, so that a burst of joins and leaves costs one.
const LIST_GAP: Duration = Duration::from_millis(20);

pub(crate) struct Reader {
    pub(crate) folder: Folder,
    pub(crate) state: Arc<DirectoryState>,
}

/// What has been read since the connection to ZooKeeper was made.
struct Known {
    sampler: Sampler<String>,
    records: HashMap<String, Entry>,
}

impl Reader {
    pub(crate) async fn run(self) {
        let registry = &self.folder.registry;
        let mut backoff = LoggedBackoff::new(registry, format!("read {}", self.folder.path));
        registry.audit().await;
        loop {
            let error = registry.while_connected(|client| self.follow(client, &mut backoff)).await;
            self.state.freshness.lock().lapse();
            backoff.wait_after(error).await;
        }
    }

    async fn follow(
        &self,
        client: Client,
        backoff: &mut LoggedBackoff,
    ) -> Result<Infallible, Error> {
        let client = &client;
        let mut wanted = self.state.wanted.subscribe();
        let mut known = Known { sampler: Sampler::for_picks(), records: HashMap::new() };
        loop {
            let listed_at = Instant::now();
            let (children, watcher) = watch_children(client, &self.folder.path).await?;
            let may_be_misspelt = children.is_empty() && !self.state.snapshot.borrow().is_known();
            self.read_listed(client, children, &mut known).await?;
            *self.state.freshness.lock() = Freshness::Watched;
            self.state.listed.send_replace(());
            backoff.reset();
            if may_be_misspelt {
                let _ = self.folder.registry.warn_if_unknown(client).await;
            }

            // `changed` consumes the watcher, so one future has to last through all the reads.
            let mut changed = pin!(watcher.changed());
            loop {
                tokio::select! {
                    biased;
                    _ = &mut changed => break,
                    () = self.state.reread.notified() => {
                        known.records.clear();
                        break;
                    }
                    () = async { drop(wanted.wait_for(Option::is_some).await) } => {
                        self.recount(client, &mut known).await?;
                    }
                }
            }
            sleep_until(listed_at + LIST_GAP).await;
        }
    }

    /// Handles a new list of children by reading their records. In a large fleet, only those that have joined are read.
    async fn read_listed(
        &self,
        client: &Client,
        mut children: Vec<String>,
        known: &mut Known,
    ) -> Result<(), Error> {
        children.sort_unstable();
        self.folder.listed(&children);
        // A plain server announces a drain by firing the watch, which does not say whose record has changed.
        let is_plain = |entry: &Entry| entry.record.protocol == Protocol::Tcp;
        if children == known.sampler.servers() || known.records.values().any(is_plain) {
            known.records.clear();
        }
        known.records.retain(|name, _| children.binary_search(name).is_ok());
        known.sampler.list(children.clone(), &mut Rng::new());
        if !known.sampler.is_whole() {
            children.retain(|name| !known.records.contains_key(name));
            let joined = self.folder.read_children(client, &children).await?;
            known.records.extend(joined.into_iter().map(|entry| (entry.id.clone(), entry)));
            self.publish(known);
        }
        self.recount(client, known).await
    }

    async fn recount(&self, client: &Client, known: &mut Known) -> Result<(), Error> {
        let began = Instant::now();
        let (entries, _) = read_sample(&mut known.sampler, &self.folder, client, |_| true).await?;
        *self.state.read_took.lock() = began.elapsed();
        let is_whole = known.sampler.is_whole();
        if !is_whole && known.update(&entries) {
            self.publish(known);
        }
        let sample = Arc::new(Snapshot::new(entries, Instant::now()));
        if is_whole {
            known.records.clear();
            self.state.snapshot.send_replace(sample.clone());
        }
        self.state.sample.send_replace(sample);
        self.state.wanted.send_replace(None);
        Ok(())
    }

    fn publish(&self, known: &Known) {
        let entries = known.records.values().cloned().collect();
        self.state.snapshot.send_replace(Arc::new(Snapshot::new(entries, Instant::now())));
    }
}

impl Known {
    /// Stores `entries`, and returns whether anything but their loads has changed.
    fn update(&mut self, entries: &[Entry]) -> bool {
        let is_changed = |entry: &&Entry| {
            self.records.insert(entry.id.clone(), (*entry).clone()).is_none_or(|old| {
                old.created != entry.created || !old.record.differs_only_in_load(&entry.record)
            })
        };
        entries.iter().filter(is_changed).count() > 0
    }
}
