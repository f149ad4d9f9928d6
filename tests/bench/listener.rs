//! Connections that arrive at a steady rate at a listener in front of forwarders, each for one echo.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use zklb_testkit::{Cluster, Pki};

use crate::effort::rounds;
use crate::network::{far_flags, far_host, far_zookeeper};
use crate::sessions::free_ports_at_once;
use crate::table::{Table, quantile};
use crate::{bare, haproxy};

const SECONDS: u32 = 3;
/// How long a connection stays open after its reply.
const HELD_FOR: Duration = Duration::from_millis(500);

/// With a `pki`, the connections between the hosts have mutual TLS.
pub async fn run(pki: Option<&Pki>) -> Table {
    let mut table = Table::new("new connections through a listener and 4 forwarders");
    free_ports_at_once();
    let cluster = Cluster::start(1).await;
    pki.inspect(|pki| pki.issue_at("far", far_host()));
    let [near, far] =
        ["client", "far"].map(|name| pki.map(|it| it.mutual(name)).unwrap_or_default());
    let flags = format!("{} {far}", far_flags());
    let programs = join_all((0..4).map(|_| bare::start())).await;
    let _forwarders = join_all(programs.iter().map(|it| cluster.forward(it.port, &flags))).await;
    let listener = cluster.listener(&format!("--zk {} {near}", far_zookeeper(&cluster))).await;
    let ports = Vec::from_iter(programs.iter().map(|it| it.port));
    let (proxy, _terminators) = match pki {
        Some(pki) => haproxy::with_tls_between(&ports, pki).await,
        None => (haproxy::run(ports, "maxconn 4000", "").await, Vec::new()),
    };
    bare::echo(&mut bare::connect(listener.port).await).await;
    // Two cores cannot make a thousand handshakes a second for both sides.
    let rates = [10, 150, if pki.is_some() { 300 } else { 1000 }];
    for _ in rounds(3) {
        for rate in rates {
            for (who, port) in [("zklb", listener.port), ("HAProxy", proxy.port)] {
                let outcomes = arrive(port, rate).await;
                let times = Vec::from_iter(outcomes.iter().flatten().copied());
                let failed = (outcomes.len() - times.len()) as f64;
                table.add(&format!("failed connections at {rate} a second"), who, failed);
                for (name, share) in [("p50", 0.5), ("p99", 0.99)] {
                    let measure = format!("ms to the first reply at {rate} a second, {name}");
                    table.add(&measure, who, quantile(&times, share));
                }
            }
        }
    }
    table
}

/// No arrival waits for an earlier one, so a queue shows in the times. `None` is a connection with no reply.
async fn arrive(port: u16, rate: u32) -> Vec<Option<f64>> {
    let began = Instant::now();
    let mut connections = JoinSet::new();
    for number in 0..rate * SECONDS {
        sleep_until(began + Duration::from_secs(number.into()) / rate).await;
        let arrived = Instant::now();
        connections.spawn(async move {
            let mut stream = bare::connect(port).await;
            bare::try_echo(&mut stream).await.ok()?;
            let took = arrived.elapsed();
            sleep(HELD_FOR).await;
            Some(took.as_secs_f64() * 1e3)
        });
    }
    connections.join_all().await
}
