//! Balancing programs that also have clients of their own.

use std::time::Instant;

use futures_util::future::join_all;
use zklb_testkit::procfs::established;
use zklb_testkit::{Cluster, Greeter, greeted, spread};

use crate::effort::rounds;
use crate::haproxy;
use crate::table::Table;

const DIRECT: usize = 200;
const ARRIVALS: usize = 2000;

pub async fn run() -> Table {
    let mut table = Table::new(
        "8 programs, one with 200 direct connections; 2,000 more, one by one, through 4 balancers",
    );
    let cluster = Cluster::start(1).await;
    for round in rounds(5) {
        let (programs, service) = (Greeter::many(8).await, format!("--service round-{round}"));
        let _observers =
            join_all(programs.iter().map(|it| cluster.observe(it.port, &service))).await;
        let listeners = join_all((0..4).map(|_| cluster.listener(&service))).await;
        arrive(&mut table, "zklb", &programs, listeners.iter().map(|it| it.port).collect()).await;
        drop((listeners, _observers));

        let programs = Greeter::many(8).await;
        let start = |_| haproxy::run(programs.iter().map(|it| it.port), "maxconn 4000", "");
        let proxies = join_all((0..4).map(start)).await;
        arrive(
            &mut table,
            "4 HAProxy instances",
            &programs,
            proxies.iter().map(|it| it.port).collect(),
        )
        .await;
    }
    table
}

async fn arrive(
    table: &mut Table,
    contender: &'static str,
    programs: &[Greeter],
    balancers: Vec<u16>,
) {
    let mut streams = Vec::new();
    for _ in 0..DIRECT {
        streams.push(greeted(programs[0].port).await.unwrap());
    }
    let began = Instant::now();
    for port in balancers.iter().cycle().take(ARRIVALS) {
        streams.push(greeted(*port).await.unwrap());
    }
    let rate = ARRIVALS as f64 / began.elapsed().as_secs_f64();
    let counts = Vec::from_iter(programs.iter().map(|program| established(program.port)));
    table.add("most minus fewest", contender, spread(&counts).into());
    table.add("connections a second", contender, rate);
}
