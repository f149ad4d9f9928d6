//! Taking a snapshot from the kernel and ZooKeeper.

use std::collections::BTreeSet;

use anyhow::Context;
use serde_json::Value;
use zklb_testkit::procfs;
use zklb_zk::{Client, Error as ZkError};

use super::{Cluster, Worker};
use crate::history::{Counter, Seconds};
use crate::processes::workers::{Address, COUNTER};
use crate::snapshot::{Footprint, Load, Snapshot};

impl Cluster {
    /// Fails while any node does not serve. Increments count from `first_count`, which this sets if it is empty.
    pub(crate) async fn snapshot(
        &self,
        after: Seconds,
        first_count: &mut Option<u64>,
    ) -> anyhow::Result<Snapshot> {
        let mut znodes = 0;
        let mut ephemerals = 0;
        let mut watches = 0;
        for node in self.ensemble.nodes() {
            let metrics = node.ask("mntr").await?;
            let metric = |name| -> anyhow::Result<usize> {
                let value = metrics.lines().find_map(|line| line.strip_prefix(name));
                Ok(value.context("a node does not serve")?.parse()?)
            };
            znodes = metric("zk_znode_count\t")?;
            ephemerals = metric("zk_ephemerals_count\t")?;
            watches += metric("zk_watch_count\t")?;
        }
        let zk = self.observer.current().context("no session with ZooKeeper")?;
        let mut records = Vec::new();
        for service in BTreeSet::from_iter(self.addresses.iter().map(|it| it.server.service())) {
            records.extend(records_of(&zk, service).await?);
        }
        let count = read_counter(&zk).await?.value;
        let increments = Some(count.saturating_sub(*first_count.get_or_insert(count)));
        let established = procfs::established_ports();
        let load = |address: &Address| {
            let own = records.iter().filter(|record| record["port"] == address.advertised);
            let counts = own.filter_map(|record| record["zklb"]["connections"].as_u64());
            Load {
                server: address.server,
                connections: established.iter().filter(|port| **port == address.port).count(),
                published: counts.map(|count| count as usize).collect(),
            }
        };
        let footprint = |worker: &Worker| Footprint {
            worker: worker.spec.member,
            resident_kib: procfs::resident(&worker.process) / 1024,
            descriptors: procfs::descriptors(&worker.process),
        };
        let lasting =
            self.workers.values().filter(|worker| worker.spec.member.is_watched_for_leaks());
        let loads = self.addresses.iter().map(load).collect();
        let footprints = lasting.map(footprint).collect();
        Ok(Snapshot {
            after,
            loads,
            increments,
            footprints,
            ephemerals,
            persistents: znodes - ephemerals,
            watches,
        })
    }
}

/// The records of `service` as plain JSON, read without zklb's own directory.
async fn records_of(zk: &Client, service: &str) -> anyhow::Result<Vec<Value>> {
    let folder = format!("/services/{service}");
    let mut records = Vec::new();
    for child in zk.list_children(&folder).await? {
        let (data, _) = zk.get_data(&format!("{folder}/{child}")).await?;
        records.push(serde_json::from_slice(&data)?);
    }
    Ok(records)
}

async fn read_counter(zk: &Client) -> anyhow::Result<Counter> {
    match zk.get_data(COUNTER).await {
        Err(ZkError::NoNode) => Ok(Counter::default()),
        found => Ok(serde_json::from_slice(&found?.0)?),
    }
}
