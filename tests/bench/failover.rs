//! From the signal that hits a server until each of its sessions has had a reply elsewhere.

use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout_at};
use zklb_client::{Client, Event, Request, Servers};
use zklb_testkit::{Cluster, Signal, WorkServer};

use crate::effort::rounds;
use crate::haproxy::HaProxy;
use crate::table::{Table, quantile};

const SESSIONS: u32 = 300;
const PAUSE: Duration = Duration::from_millis(20);
/// A session that does not work again by then counts with this time.
const GIVE_UP: Duration = Duration::from_secs(10);

pub async fn run(signal: Signal) -> Table {
    let mut table = Table::new(match signal {
        Signal::KILL => "kill -9 of a server with 100 of 300 busy sessions",
        _ => "SIGSTOP of a server with 100 of 300 busy sessions, heartbeat 100 ms",
    });
    for _ in rounds(5) {
        let cluster = Cluster::start(1).await;
        let servers = cluster.servers(3).await;
        strike(&mut table, "zklb", cluster.service().into(), &servers[2], signal).await;

        for (who, is_tuned) in [("HAProxy, tuned", true), ("HAProxy, default", false)] {
            let servers = cluster.servers_with(3, "--no-rebalance").await;
            let proxy = if is_tuned {
                HaProxy::tuned(&servers).await
            } else {
                HaProxy::checking(&servers).await
            };
            strike(&mut table, who, vec![proxy.address.clone()].into(), &servers[2], signal).await;
        }
    }
    table
}

async fn strike(
    table: &mut Table,
    who: &str,
    servers: Servers,
    victim: &WorkServer,
    signal: Signal,
) {
    let client = match signal {
        Signal::KILL => Client::new(servers),
        _ => Client::builder(servers).heartbeat(Duration::from_millis(100)).build(),
    };
    let ((working, mut works_again), mut tasks) = (mpsc::unbounded_channel(), JoinSet::new());
    for _ in 0..SESSIONS {
        let ((session, mut events), mut working) =
            (client.connect_with_events().await.unwrap(), Some(working.clone()));
        tasks.spawn(async move {
            loop {
                let resumed = tokio::select! {
                    biased;
                    event = events.recv() => matches!(event, Some(Event::Resumed { .. })),
                    () = sleep(PAUSE) => false,
                };
                if session.call(Request::idempotent(&[0; 64][..])).await.is_err() {
                    return;
                } else if resumed && let Some(working) = working.take() {
                    working.send(Instant::now()).unwrap();
                }
            }
        });
    }
    sleep(Duration::from_millis(fastrand::u64(1000..1200))).await;
    let victims = victim.count().await;
    assert!(works_again.is_empty(), "sessions failed over before the fault");

    let (struck, mut times) = (Instant::now(), Vec::new());
    victim.signal(signal);
    for _ in 0..victims {
        let at = timeout_at((struck + GIVE_UP).into(), works_again.recv()).await;
        times.push(at.map_or(GIVE_UP, |at| at.unwrap() - struck).as_secs_f64() * 1e3);
    }
    table.add("ms until working again, p50", who, quantile(&times, 0.5));
    table.add("ms until working again, p99", who, quantile(&times, 0.99));
    table.add("requests failed", who, std::iter::from_fn(|| tasks.try_join_next()).count() as f64);
    tasks.shutdown().await;
}
