//! From the signal that hits a server until each of its sessions has had a reply elsewhere.

use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::sleep;
use zklb_client::{Client, Event, Request, Servers};
use zklb_testkit::{Cluster, Signal, WorkServer, in_time};

use crate::haproxy::HaProxy;
use crate::table::{ROUNDS, Table, quantile};

const SESSIONS: u32 = 300;
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub enum Fault {
    Kill,
    Freeze,
}

pub async fn run(fault: Fault) -> Table {
    let mut table = Table::new(match fault {
        Fault::Kill => "kill: kill -9 of a server with 100 of 300 busy sessions",
        Fault::Freeze => {
            "freeze: SIGSTOP of a server with 100 of 300 busy sessions, heartbeat 100 ms"
        }
    });
    for _ in 0..ROUNDS {
        let cluster = Cluster::start(1).await;
        let mut servers = cluster.servers(3).await;
        strike(&mut table, "zklb", cluster.service().into(), &servers[2], fault).await;

        servers[2] = cluster.server("").await;
        let proxy = HaProxy::tuned(&servers).await;
        for server in &servers {
            server.holds(0).await;
        }
        strike(
            &mut table,
            "HAProxy, tuned",
            vec![proxy.address.clone()].into(),
            &servers[2],
            fault,
        )
        .await;
    }
    table
}

async fn strike(
    table: &mut Table,
    who: &'static str,
    servers: Servers,
    victim: &WorkServer,
    fault: Fault,
) {
    let (signal, client) = match fault {
        Fault::Kill => (Signal::KILL, Client::new(servers)),
        Fault::Freeze => {
            (Signal::STOP, Client::builder(servers).heartbeat(Duration::from_millis(100)).build())
        }
    };
    let ((working, mut works_again), mut tasks) = (mpsc::unbounded_channel(), JoinSet::new());
    for _ in 0..SESSIONS {
        let ((session, mut events), working) =
            (client.connect_with_events().await.unwrap(), working.clone());
        tasks.spawn(async move {
            loop {
                let resumed = tokio::select! {
                    biased;
                    event = events.recv() => matches!(event, Some(Event::Resumed { .. })),
                    () = sleep(PAUSE) => false,
                };
                if session.call(Request::idempotent(&[0; 64][..])).await.is_err() {
                    return;
                } else if resumed {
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
        let at = in_time("a session to work again", works_again.recv()).await.unwrap();
        times.push((at - struck).as_secs_f64() * 1e3);
    }
    table.add("ms until working again, p50", who, quantile(&times, 0.5));
    table.add("ms until working again, p99", who, quantile(&times, 0.99));
    table.add("requests failed", who, std::iter::from_fn(|| tasks.try_join_next()).count() as f64);
    tasks.shutdown().await;
}
