//! Reading many records of a service at once.

use std::collections::HashSet;
use std::fmt::Display;

use parking_lot::Mutex;
use tokio::time::Instant;
use zklb_log::warn;
use zklb_zk::{Client, Data, Error as ZkError, NodePath, children, read_children};

use crate::error::Error;
use crate::records::record::Record;
use crate::records::snapshot::{Entry, Snapshot};
use crate::registry::Registry;

/// A service's records, read only when asked for. It warns once of each child that is not a record.
#[derive(Debug)]
pub struct Folder {
    pub(crate) registry: Registry,
    pub(crate) path: NodePath,
    skipped: Mutex<HashSet<String>>,
}

impl Folder {
    /// The folder of `registry`'s service.
    pub fn new(registry: &Registry) -> Self {
        Self { registry: registry.clone(), path: registry.folder(), skipped: Mutex::default() }
    }

    /// The records as they are now.
    pub async fn read(&self) -> Result<Snapshot, Error> {
        let read = |client: Client| async move {
            let children = children(&client, &self.path).await?;
            self.listed(&children);
            Ok(Snapshot::new(self.read_children(&client, &children).await?, Instant::now()))
        };
        self.registry.ask(&self.path, read).await
    }

    /// Takes note of a new listing, and forgets the warnings about children that have gone.
    pub(crate) fn listed(&self, children: &[String]) {
        self.skipped.lock().retain(|id| children.contains(id));
    }

    /// The records among `children`, in no order.
    pub(crate) async fn read_children(
        &self,
        client: &Client,
        children: &[String],
    ) -> Result<Vec<Entry>, ZkError> {
        let results = read_children(client, &self.path, children).await?;
        Ok(results.into_iter().filter_map(|(id, result)| self.entry(id, result)).collect())
    }

    fn entry(&self, id: &str, result: Result<Data, ZkError>) -> Option<Entry> {
        let limit = self.registry.service().max_record;
        match result {
            Ok((data, stat)) => match Record::decode(&data, limit) {
                Ok(record) => {
                    // Only the records of other registries have no revision.
                    if record.revision == 0 {
                        self.registry.warn_if_spring_record(&data);
                    }
                    return Some(Entry { id: id.into(), created: stat.czxid as u64, record });
                }
                Err(error) => self.skip(id, error),
            },
            Err(ZkError::NoNode) => {}
            Err(error) => self.skip(id, error),
        }
        None
    }

    fn skip(&self, id: &str, why: impl Display) {
        if self.skipped.lock().insert(id.into()) {
            warn!("skipping {id:?} in {}: {why}", self.path);
        }
    }
}
