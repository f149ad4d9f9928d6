//! Balancing programs that also have clients of their own.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::interval;
use zklb_localzk::free_port;
use zklb_testkit::procfs::established;
use zklb_testkit::{Cluster, Greeter, Program, greeted, spread};

use crate::effort::rounds;
use crate::haproxy;
use crate::table::Table;

const DIRECT: usize = 200;
const ARRIVALS: usize = 2000;
/// The pause between arrivals, where they are paced.
const GAP: Duration = Duration::from_millis(10);

pub async fn run() -> Table {
    let mut table = Table::new(
        "8 programs, one with 200 direct connections; 2,000 more, one by one, through 4 balancers",
    );
    let cluster = Cluster::start(1).await;
    for round in rounds(5) {
        let programs = Greeter::many(8).await;
        let service = format!("--service round-{round}");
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

/// Measures the spread through HAProxy, with arrivals at a steady pace. As many again arrive afterwards, which would
/// show a weight that oscillates.
pub async fn agent_check() -> Table {
    let mut table = Table::new(
        "8 programs, one with 200 direct connections; 100 more a second, through 4 HAProxy instances",
    );
    let cluster = Cluster::start(1).await;
    for round in rounds(5) {
        // Both wait most of the time, so they can run side by side.
        let service = format!("round-{round}");
        let (told, alone) =
            tokio::join!(spreads(&cluster, Some(&service)), spreads(&cluster, None));
        for (contender, spreads) in [("with --agent-check", told), ("HAProxy alone", alone)] {
            let widest = spreads.iter().max().unwrap();
            table.add("most minus fewest after 2,000", contender, spreads[0].into());
            table.add("the widest gap during the next 2,000", contender, (*widest).into());
        }
    }
    table
}

/// The spread of the counts once the first arrivals are in, and then after each tenth connection. Without a `service`
/// there are no observers.
async fn spreads(cluster: &Cluster, service: Option<&str>) -> Vec<u32> {
    let programs = Greeter::many(8).await;
    let servers =
        Vec::from_iter(programs.iter().map(|it| (it.port, service.map(|_| free_port().unwrap()))));
    let observe = async |&(port, agent): &(u16, Option<u16>)| {
        Some(
            cluster
                .observe(port, &format!("--service {} --agent-check {}", service?, agent?))
                .await,
        )
    };
    let _observers = join_all(servers.iter().map(observe)).await;
    let start = |_| Program::agent_checking(&servers, "2s");
    let proxies = join_all((0..4).map(start)).await;

    let mut streams = Vec::new();
    let mut spreads = Vec::new();
    for _ in 0..DIRECT {
        streams.push(greeted(programs[0].port).await.unwrap());
    }
    let mut pace = interval(GAP);
    for (arrived, proxy) in (1..=2 * ARRIVALS).zip(proxies.iter().cycle()) {
        pace.tick().await;
        streams.push(greeted(proxy.port).await.unwrap());
        if arrived >= ARRIVALS && arrived % 10 == 0 {
            spreads.push(spread(&Vec::from_iter(programs.iter().map(Greeter::count))));
        }
    }
    spreads
}
