//! Taking a census from the kernel and ZooKeeper.

use anyhow::Context;
use serde_json::Value;
use zklb_testkit::procfs;
use zklb_zk::{Client, Error as ZkError};

use super::{Actor, Stage};
use crate::cast::Role;
use crate::census::{Census, Footprint, Load};
use crate::history::{Counter, Seconds};
use crate::processes::actors::{Address, COUNTER};

impl Stage {
    /// Fails while any node does not serve. Increments count from `first_count`, which this sets if it is empty.
    pub(crate) async fn census(
        &self,
        after: Seconds,
        first_count: &mut Option<u64>,
    ) -> anyhow::Result<Census> {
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
        let mut records = records_of(&zk, Role::Server).await?;
        records.extend(records_of(&zk, Role::HaServer).await?);
        records.extend(records_of(&zk, Role::Program).await?);
        let count = read_counter(&zk).await?.value;
        let increments = Some(count.saturating_sub(*first_count.get_or_insert(count)));
        let load = |address: &Address| {
            let own = records.iter().filter(|record| record["port"] == address.advertised);
            let counts = own.filter_map(|record| record["zklb"]["connections"].as_u64());
            Load {
                server: address.server,
                connections: procfs::established(address.port) as usize,
                published: counts.map(|count| count as usize).collect(),
            }
        };
        let footprint = |actor: &Actor| Footprint {
            actor: actor.part.member,
            resident_kib: procfs::resident(&actor.process) / 1024,
            descriptors: procfs::descriptors(&actor.process),
        };
        let lasting = self.actors.values().filter(|actor| !actor.part.member.is_mortal());
        let loads = self.addresses.iter().map(load).collect();
        let footprints = lasting.map(footprint).collect();
        Ok(Census {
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

/// As plain JSON, read without our own directory.
async fn records_of(zk: &Client, role: Role) -> anyhow::Result<Vec<Value>> {
    let folder = format!("/services/{}", role.service());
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
