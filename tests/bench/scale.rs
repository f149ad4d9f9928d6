//! A simulated fleet far larger than one machine can run, and what its reads cost a real ZooKeeper.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use zklb_registry::{Peers, Registry};
use zklb_testkit::Cluster;
use zklb_testkit::simulation::simulate_events;

use crate::effort::{effort, rounds};
use crate::table::Table;

const SERVERS: usize = 10_000;

fn simulate(table: &mut Table) {
    let (servers, seconds) = effort((SERVERS, 300), (SERVERS / 10, 90));
    for (event, report) in simulate_events(servers, servers as u32 * 1000, seconds) {
        let mut add =
            |measure, value| table.add(&format!("simulated, {event}: {measure}"), "zklb", value);
        report.nearly_level_after.inspect(|time| add("s until within 3%", time.as_secs_f64()));
        report.level_after.inspect(|time| add("s until within 1%", time.as_secs_f64()));
        add("most minus fewest", report.spread as f64);
        add("excess", report.excess as f64);
        add("moves", report.moves as f64);
        add("late moves", report.late_moves as f64);
        add("swing", report.swing as f64);
        add("records read a second", report.reads as f64 / f64::from(seconds));
        add("names listed a second", report.names as f64 / f64::from(seconds));
        add("records written a second", report.writes as f64 / f64::from(seconds));
    }
}

pub async fn run() -> Table {
    let title = format!("a simulated fleet, and {SERVERS} records on one ZooKeeper node");
    let mut table = Table::new(title);
    simulate(&mut table);
    let cluster = Cluster::start(1).await;
    let _model = cluster.server("").await;
    let (record, _) = cluster.records().await.remove(0);
    let plant = async |port: usize| {
        let mut record = record.clone();
        record["port"] = port.into();
        cluster.put_record(&format!("{port:036}"), record).await;
    };
    stream::iter(1..SERVERS).for_each_concurrent(100, plant).await;
    table.add("bytes in a record", "zklb", record.to_string().len() as f64);

    let mut readers = [(); 4].map(|()| Peers::new(&Registry::open(cluster.service())));
    let mut review_for = async |time| {
        let began = Instant::now();
        let reviews = Cell::new(0);
        let review = async |peers: &mut Peers| {
            while began.elapsed() < time {
                peers.read(|_| true).await.unwrap();
                reviews.update(|reviews| reviews + 1);
            }
        };
        join_all(readers.iter_mut().map(review)).await;
        f64::from(reviews.get()) / began.elapsed().as_secs_f64()
    };
    review_for(Duration::from_secs(5)).await;
    for _ in rounds(5) {
        table.add("reviews read a second", "zklb", review_for(Duration::from_secs(2)).await);
        let began = Instant::now();
        let directory = cluster.directory();
        directory.changes().changed().await.unwrap();
        assert_eq!(directory.snapshot().entries().len(), SERVERS);
        table.add("ms for a new client to read all", "zklb", began.elapsed().as_secs_f64() * 1e3);
    }
    table
}
