//! The obvious client: it reads the published counts, and takes the lowest on trust.

use std::collections::HashMap;
use std::process::Command;

use futures_util::future::join_all;
use zklb_client::{Client, Service};
use zklb_registry::{Directory, Registry};
use zklb_testkit::{Cluster, Process};

/// The argument that makes the benchmark's own executable this client.
pub const ROLE: &str = "published-minimum";

pub fn start(cluster: &Cluster, sessions: u32) -> Process {
    let mut command = Command::new(std::env::current_exe().unwrap());
    Process::spawn(command.args([ROLE, &cluster.zk, &cluster.name, &sessions.to_string()]))
}

pub async fn hold(zk: &str, service: &str, sessions: u32) -> ! {
    let directory = Directory::open(&Registry::open(Service::new(zk, service).unwrap()));
    directory.changes().changed().await.unwrap();
    let addresses =
        Vec::from_iter(directory.snapshot().entries().iter().map(|it| it.record.address.clone()));
    let clients: HashMap<_, _> = addresses
        .into_iter()
        .map(|address| (address.clone(), Client::new(vec![address])))
        .collect();
    let open = async |_| {
        let snapshot = directory.refresh().await;
        let records = snapshot.entries().iter().map(|entry| &entry.record);
        let lowest = records.min_by_key(|record| (record.connections, fastrand::u32(..))).unwrap();
        clients[&lowest.address].connect().await.unwrap()
    };
    let _sessions = join_all((0..sessions).map(open)).await;
    std::future::pending().await
}
