//! The obvious client: it reads the published counts, and takes the lowest on trust.

use std::collections::HashMap;

use futures_util::future::join_all;
use zklb_client::{Client, Service};
use zklb_registry::{Directory, Registry};

/// Opens `sessions`, which stay open until the process ends.
pub async fn land(service: Service, sessions: usize) {
    let directory = Directory::open(&Registry::open(service));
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
    std::mem::forget(join_all((0..sessions).map(open)).await);
}
