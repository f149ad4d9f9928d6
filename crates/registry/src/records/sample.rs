//! Reading a bounded sample of a service's records.

use std::collections::HashMap;

use fastrand::Rng;
use tokio::time::Instant;
use zklb_balance::Sampler;
use zklb_zk::{Client, Error as ZkError, children};

use crate::error::Error;
use crate::records::folder::Folder;
use crate::records::loopback::Locality;
use crate::records::record::{Record, State};
use crate::records::snapshot::{Entry, Snapshot};
use crate::registry::Registry;

/// Reads the next sample, with the number of servers that each record represents. The sampler is told the loads of
/// those that are `wanted`, so that it can keep the lightest in its next samples.
pub(crate) async fn read_sample(
    sampler: &mut Sampler<String>,
    folder: &Folder,
    client: &Client,
    wanted: impl Fn(&Record) -> bool,
) -> Result<(Vec<Entry>, HashMap<String, f64>), ZkError> {
    let drawn = sampler.draw(&mut Rng::new());
    let names = Vec::from_iter(drawn.iter().map(|(name, _)| name.clone()));
    let entries = folder.read_children(client, &names).await?;
    sampler.seen(loads(entries.iter().filter(|entry| wanted(&entry.record))));
    Ok((entries, drawn.into_iter().collect()))
}

/// The names and loads of the servers that can take sessions, and whose loads are known.
fn loads<'a>(entries: impl Iterator<Item = &'a Entry>) -> impl Iterator<Item = (String, f64)> {
    let has_room = |Entry { record, .. }: &&Entry| {
        record.state == State::Up
            && record.is_counted()
            && record.max_connections.is_none_or(|cap| record.connections < cap)
    };
    entries
        .filter(has_room)
        .map(|Entry { id, record, .. }| (id.clone(), record.count_by_work().load()))
}

/// A server's reader of its peers' records, for its rebalancing reviews. It sets no watch.
#[derive(Debug)]
pub struct Peers {
    folder: Folder,
    locality: Locality,
    sampler: Sampler<String>,
    /// The folder's `pzxid` when it was last listed, which changes whenever a child is added or removed.
    listed_at: Option<i64>,
}

impl Peers {
    /// The servers of `registry`'s service.
    pub fn new(registry: &Registry) -> Self {
        Self {
            folder: Folder::new(registry),
            locality: Locality::new(registry.service().ensemble()),
            sampler: Sampler::for_reviews(),
            listed_at: None,
        }
    }

    /// The names of the peers' znodes in order, as of the last read.
    pub fn names(&self) -> &[String] {
        self.sampler.servers()
    }

    /// The records that are `wanted` in a new sample, each with the number of servers that it stands for. A
    /// server on another host's loopback is no peer, since this server's clients cannot move there.
    pub async fn read(
        &mut self,
        wanted: impl Fn(&Record) -> bool,
    ) -> Result<Vec<(Entry, f64)>, Error> {
        let locality = self.locality.clone();
        let wanted = |record: &Record| locality.reaches(record) && wanted(record);
        let zk = self.folder.registry.zookeeper().clone();
        let this = &mut *self;
        let is_wanted = &wanted;
        let read = zk.while_connected(|client| async move {
            this.list(&client).await?;
            read_sample(&mut this.sampler, &this.folder, &client, is_wanted).await
        });
        let (entries, shares) = read.await.map_err(|error| Error::Refused {
            path: self.folder.path.to_string(),
            cause: zk.explain(&error),
        })?;
        let sample = Snapshot::new(entries, Instant::now());
        let entries = sample.entries().iter().filter(|entry| wanted(&entry.record));
        Ok(entries.filter_map(|entry| Some((entry.clone(), *shares.get(&entry.id)?))).collect())
    }

    async fn list(&mut self, client: &Client) -> Result<(), ZkError> {
        let mut changed_at = None;
        // A small fleet is listed every time, since that costs no more than asking whether the list has changed.
        if !self.sampler.is_whole() {
            changed_at = client.check_stat(self.folder.path.as_str()).await?.map(|stat| stat.pzxid);
            if changed_at == self.listed_at || !self.sampler.is_turn_to_list(&mut Rng::new()) {
                return Ok(());
            }
        }
        let names = children(client, &self.folder.path).await?;
        self.folder.listed(&names);
        self.sampler.list(names, &mut Rng::new());
        self.listed_at = changed_at;
        Ok(())
    }
}
