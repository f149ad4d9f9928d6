//! A simulated fleet far larger than one machine can run, and what its reads cost a real ZooKeeper.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use zklb_registry::{Folder, Registry};
use zklb_testkit::Cluster;
use zklb_testkit::simulation::life_story;

use crate::effort::{effort, rounds};
use crate::table::Table;

const SERVERS: usize = 1000;

fn simulate(table: &mut Table) {
    let (sessions, seconds) = effort((1_000_000, 120), (100_000, 40));
    for (event, report) in life_story(SERVERS, sessions, seconds) {
        let mut add =
            |measure, value| table.add(&format!("simulated, {event}: {measure}"), "zklb", value);
        report.level_after.inspect(|time| add("s until level", time.as_secs_f64()));
        add("most minus fewest", report.spread as f64);
        add("excess", report.excess as f64);
        add("moves", report.moves as f64);
        add("late moves", report.late_moves as f64);
        add("swing", report.swing as f64);
        add("records read a second", report.reads as f64 / f64::from(seconds));
    }
}

pub async fn run() -> Table {
    let mut table =
        Table::new(format!("{SERVERS} servers, simulated; their records on one ZooKeeper node"));
    simulate(&mut table);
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
    for _ in rounds(5) {
        let rates =
            join_all(folders.iter().map(|folder| read_for(folder, Duration::from_secs(2)))).await;
        table.add("records read a second", "zklb", rates.iter().sum());
        table.add("bytes in a record", "zklb", stat.data_length.into());
    }
    table
}
