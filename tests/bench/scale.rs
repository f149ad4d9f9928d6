//! A simulated fleet far larger than one machine can run, and what its reads cost a real ZooKeeper.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use zklb_registry::{Folder, Registry};
use zklb_testkit::Cluster;
use zklb_testkit::simulation::{Report, life_story};

use crate::table::{ROUNDS, Table};

const SERVERS: usize = 1000;
const SECONDS: u32 = 120;

fn simulate() {
    println!("simulated: {SERVERS} servers and 1000000 sessions, {SECONDS} s after each event");
    println!("  event                level after  spread  excess   moves    late  swing  reads/s");
    for (event, report) in life_story(SERVERS, 1_000_000, SECONDS) {
        let Report { spread, excess, moves, late_moves, swing, .. } = report;
        let after = report.level_after.map_or("never".into(), |time| format!("{time:.1?}"));
        let reads = report.reads / u64::from(SECONDS);
        println!(
            "  {event:20} {after:>11} {spread:7} {excess:7} {moves:7} {late_moves:7} {swing:6} {reads:8}"
        );
    }
}

pub async fn run() -> Table {
    simulate();
    let mut table =
        Table::new(format!("reads: a folder of {SERVERS} records on one ZooKeeper node"));
    let cluster = Cluster::start(1).await;
    let _model = cluster.server("").await;
    let (mut record, stat) = cluster.records().await.remove(0);
    for port in 1..SERVERS {
        record["port"] = port.into();
        cluster.plant(&format!("{port:036}"), record.clone()).await;
    }
    let folders = [(); 4].map(|()| Folder::new(&Registry::open(cluster.service())));
    let read_for = async |folder: &Folder, time| {
        let (began, mut records) = (Instant::now(), 0);
        while began.elapsed() < time {
            records += folder.read().await.unwrap().entries().len();
        }
        records as f64 / began.elapsed().as_secs_f64()
    };
    read_for(&folders[0], Duration::from_secs(5)).await;
    for _ in 0..ROUNDS {
        let rates =
            join_all(folders.iter().map(|folder| read_for(folder, Duration::from_secs(2)))).await;
        table.add("records read a second", "zklb", rates.iter().sum());
        table.add("bytes in a record", "zklb", stat.data_length.into());
    }
    table
}
