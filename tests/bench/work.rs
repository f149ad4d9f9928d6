//! Balancing by work, beside least connections and a maximum connection age.

pub mod cost;
mod sessions;

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use zklb_localzk::free_port;
use zklb_testkit::databases::Postgres;
use zklb_testkit::stock::{Call, Callers, Worker};
use zklb_testkit::traces::{Balancer, Trace, play};
use zklb_testkit::{Cluster, Process, Signal};

use crate::effort::{effort, rounds};
use crate::haproxy;
use crate::table::{Table, quantile};

/// How long a fleet has to become level, and for how long it is then measured.
const SETTLING: Duration = Duration::from_secs(35);
const SAMPLE: Duration = Duration::from_secs(5);
const MAXIMUM_AGE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Contender {
    Work,
    Connections,
    HaProxy,
    MaximumAge,
}

impl Contender {
    const ALL: [Self; 4] = [Self::Work, Self::Connections, Self::HaProxy, Self::MaximumAge];

    fn name(self) -> &'static str {
        match self {
            Self::Work => "--balance work",
            Self::Connections => "--balance connections",
            Self::HaProxy => "HAProxy",
            Self::MaximumAge => "HAProxy, maximum age 20 s",
        }
    }

    fn is_zklb(self) -> bool {
        matches!(self, Self::Work | Self::Connections)
    }

    fn worker(self, worker: Worker) -> Worker {
        Worker { maximum_age: (self == Self::MaximumAge).then_some(MAXIMUM_AGE), ..worker }
    }

    /// Starts what the clients dial, in front of the servers that have or will have `ports`.
    async fn front(self, cluster: &Cluster, flags: &str, ports: &[u16]) -> (u16, Box<dyn Send>) {
        if self.is_zklb() {
            let listener = cluster.listener(flags).await;
            return (listener.port, Box::new(listener));
        }
        let checks = "retries 3\noption redispatch 1\ndefault-server check inter 500ms";
        let proxy = haproxy::run(ports.iter().copied(), "", checks).await;
        (proxy.port, Box::new(proxy))
    }

    async fn observe(self, cluster: &Cluster, protocol: &str, ports: &[u16]) -> Vec<Process> {
        let flags = format!("--protocol {protocol} {}", self.name());
        join_all(ports.iter().filter(|_| self.is_zklb()).map(|port| cluster.observe(*port, &flags)))
            .await
    }
}

/// 33 clients, of which six are 25 times as busy.
fn unequal_rates() -> Vec<u32> {
    (0..33).map(|client| if client % 6 == 0 { 25 } else { 1 }).collect()
}

fn highest_over_mean(calls: &[Call], ports: &[u16]) -> f64 {
    let highest = ports
        .iter()
        .map(|port| calls.iter().filter(|it| it.server == *port).count())
        .max()
        .unwrap();
    (highest * ports.len()) as f64 / calls.len() as f64
}

/// The contenders run side by side, since their servers mostly sleep.
pub async fn join() -> Table {
    let mut table = Table::new(
        "33 clients, six of them 25 times as busy, 40 s after two servers have joined one",
    );
    for _ in rounds(3) {
        let grpc = join_all(Contender::ALL.map(join_grpc)).await;
        // Neither has a way to limit a connection's age without failing a call.
        let ageless = [Contender::Work, Contender::Connections, Contender::HaProxy];
        let postgres = join_all(ageless.map(join_postgres)).await;
        let sessions = join_all(ageless.map(sessions::join)).await;
        for (protocol, outcomes) in
            [("gRPC", grpc), ("PostgreSQL", postgres), ("sessions", sessions)]
        {
            for (contender, (imbalance, failed)) in Contender::ALL.into_iter().zip(outcomes) {
                table.add(
                    &format!("{protocol}: the most calls over the mean"),
                    contender.name(),
                    imbalance,
                );
                table.add(&format!("{protocol}: failed calls"), contender.name(), failed as f64);
            }
        }
    }
    table
}

async fn join_grpc(contender: Contender) -> (f64, usize) {
    let cluster = Cluster::shared().await;
    let ports = [(); 3].map(|()| free_port().unwrap());
    let worker = contender.worker(Worker::taking(10));
    let _first =
        (worker.start(ports[0]).await, contender.observe(&cluster, "grpc", &ports[..1]).await);
    let (port, _front) = contender.front(&cluster, "--protocol grpc", &ports).await;
    let mut callers = Callers::start("grpcio", port, &unequal_rates());
    callers.arrive(&ports).await;
    sleep(SAMPLE).await;
    let _workers = join_all(ports[1..].iter().map(|port| worker.start(*port))).await;
    let _observers = contender.observe(&cluster, "grpc", &ports[1..]).await;
    sleep(SETTLING).await;
    (highest_over_mean(&callers.calls_within(SAMPLE).await, &ports), callers.finish().await)
}

async fn join_postgres(contender: Contender) -> (f64, usize) {
    let cluster = Cluster::shared().await;
    let primary = Postgres::primary().await;
    let mut replicas = [primary.replica().await, primary.replica().await, primary.replica().await];
    let ports = replicas.each_ref().map(|it| it.port);
    join_all(replicas[1..].iter_mut().map(|it| it.stop(Signal::INT))).await;
    let _first = contender.observe(&cluster, "postgres", &[primary.port, ports[0]]).await;
    let (port, _front) =
        contender.front(&cluster, "--protocol postgres --role replica", &ports).await;
    let mut callers = Callers::start("asyncpg", port, &unequal_rates());
    callers.arrive(&ports).await;
    sleep(SAMPLE).await;
    join_all(replicas[1..].iter_mut().map(Postgres::start)).await;
    let _observers = contender.observe(&cluster, "postgres", &ports[1..]).await;
    sleep(SETTLING).await;
    (highest_over_mean(&callers.calls_within(SAMPLE).await, &ports), callers.finish().await)
}

pub async fn slow() -> Table {
    let mut table = Table::new(
        "four gRPC servers at 70% load, of which one is five times slower; the second 40 s",
    );
    for _ in rounds(3) {
        for (contender, calls) in
            Contender::ALL.into_iter().zip(join_all(Contender::ALL.map(with_a_slow_server)).await)
        {
            let times = Vec::from_iter(calls.iter().map(|call| call.took.as_secs_f64() * 1e3));
            table.add("p99 of a call, ms", contender.name(), quantile(&times, 0.99));
            table.add(
                "calls past their deadline of 5 s",
                contender.name(),
                calls.iter().filter(|it| it.server == 0).count() as f64,
            );
        }
    }
    table
}

/// The servers can serve 160 calls a second in all, and get 112.
async fn with_a_slow_server(contender: Contender) -> Vec<Call> {
    let cluster = Cluster::shared().await;
    let start = |milliseconds| {
        contender
            .worker(Worker { at_once: 1, ..Worker::taking(milliseconds) })
            .start(free_port().unwrap())
    };
    let workers = join_all([20, 20, 20, 100].map(start)).await;
    let ports = Vec::from_iter(workers.iter().map(|it| it.port));
    let _observers = contender.observe(&cluster, "grpc", &ports).await;
    let (port, _front) = contender.front(&cluster, "--protocol grpc", &ports).await;
    let callers = Callers::start("grpcio", port, &[2; 56]);
    sleep(SETTLING + SAMPLE).await;
    callers.calls_within(SETTLING + SAMPLE).await
}

/// The rules were chosen with other seeds, and without the traces `Waves` and `TwoKinds`.
pub fn traces() -> Table {
    let mut table = Table::new("a model with 50 connections for each server");
    let balancers = [
        ("work", Balancer::Work),
        ("connections", Balancer::Connections),
        ("maximum age 60 s", Balancer::MaximumAge),
    ];
    for (servers, minutes) in [(8, effort(60, 10)), (200, effort(30, 1))] {
        for trace in Trace::ALL {
            for round in rounds(3) {
                for (name, balancer) in balancers {
                    let outcome = play(
                        trace,
                        balancer,
                        servers,
                        Duration::from_mins(minutes),
                        1000 + u64::from(round),
                    );
                    table.add(
                        &format!("{servers} servers, {trace:?}: the highest work over the mean"),
                        name,
                        outcome.imbalance,
                    );
                    if balancer == Balancer::MaximumAge {
                        let measure =
                            format!("{servers} servers, {trace:?}: the highest work over the mean");
                        table.add(&measure, "the heaviest client alone", outcome.floor);
                    }
                    table.add(
                        &format!("{servers} servers, {trace:?}: moves an hour for each connection"),
                        name,
                        outcome.moves_an_hour,
                    );
                }
            }
        }
    }
    table
}
