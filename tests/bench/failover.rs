//! From the signal that hits a server until each of its sessions has had a reply elsewhere.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout, timeout_at};
use zklb_client::{Client, Event, Request};
use zklb_testkit::{Cluster, Signal, WorkServer, eventually_eq};

use crate::effort::rounds;
use crate::haproxy::HaProxy;
use crate::network::{far_servers, far_service, round_trip};
use crate::redialer::Redialer;
use crate::sessions::free_ports_at_once;
use crate::table::{Table, quantile};

const PAYLOAD: Bytes = Bytes::from_static(&[0; 64]);
/// A session that does not work again by then counts with this time.
const GIVE_UP: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Scenario {
    title: &'static str,
    signal: Signal,
    servers: usize,
    sessions: usize,
    /// The pause between a reply and the next request.
    pause: Duration,
    heartbeat: Duration,
    /// The sessions that begin to open just before the signal.
    opening: usize,
}

pub const KILL: Scenario = Scenario {
    title: "kill -9 of one of 4 servers, under 2,000 sessions of one process",
    signal: Signal::KILL,
    servers: 4,
    sessions: 2000,
    pause: Duration::from_secs(1),
    heartbeat: Duration::from_secs(2),
    opening: 0,
};
pub const KILL_OPENING: Scenario =
    Scenario { title: "the same kill, while the process opens 6,000 more", opening: 6000, ..KILL };
pub const KILL_SATURATED: Scenario = Scenario {
    title: "the same kill, with no pause between requests",
    pause: Duration::ZERO,
    ..KILL
};
pub const FREEZE: Scenario = Scenario {
    title: "SIGSTOP of one of 3 servers, under 300 busy sessions with a heartbeat of 100 ms",
    signal: Signal::STOP,
    servers: 3,
    sessions: 300,
    pause: Duration::from_millis(20),
    heartbeat: Duration::from_millis(100),
    opening: 0,
};
pub const KILL_SMALL: Scenario = Scenario {
    title: "kill -9 of one of 3 servers, under 300 busy sessions",
    signal: Signal::KILL,
    heartbeat: KILL.heartbeat,
    ..FREEZE
};

#[derive(Clone)]
enum Route {
    Zklb(Client),
    Proxy(u16),
}

/// What the sessions report to the benchmark.
#[derive(Default)]
struct Tally {
    opened: AtomicU64,
    replies: AtomicU64,
    failures: AtomicU64,
}

#[derive(Clone)]
struct Worker {
    scenario: Scenario,
    tally: Arc<Tally>,
    /// Takes the time of the first reply after a failover. Only sessions from before the fault have it.
    works_again: Option<mpsc::UnboundedSender<Instant>>,
}

pub async fn run(scenario: Scenario) -> Table {
    let mut table = Table::new(scenario.title);
    let cluster = Cluster::start(1).await;
    free_ports_at_once();
    for _ in rounds(5) {
        let servers = far_servers(&cluster, scenario.servers, "").await;
        let client = Client::builder(far_service(&cluster)).heartbeat(scenario.heartbeat).build();
        inject(&mut table, "zklb", scenario, Route::Zklb(client.clone()), &servers).await;
        client.close().await;
        drop(servers);
        cluster.clear().await;

        let servers = far_servers(&cluster, scenario.servers, "--no-rebalance").await;
        let proxy = HaProxy::tuned(&servers).await;
        inject(&mut table, "HAProxy", scenario, Route::Proxy(proxy.address.port()), &servers).await;
        drop(servers);
        cluster.clear().await;
    }
    table
}

async fn inject(
    table: &mut Table,
    who: &str,
    scenario: Scenario,
    route: Route,
    servers: &[WorkServer],
) {
    let (works_again, mut times) = mpsc::unbounded_channel();
    let mut tasks = JoinSet::new();
    let worker = Worker { scenario, tally: Arc::default(), works_again: Some(works_again) };
    let tally = worker.tally.clone();
    let newcomer = Worker { works_again: None, ..worker.clone() };
    for _ in 0..scenario.sessions {
        tasks.spawn(worker.clone().work(route.clone()));
    }
    eventually_eq("the sessions", scenario.sessions as u64, async || tally.opened.load(Relaxed))
        .await;
    sleep(Duration::from_millis(500)).await;
    let began = Instant::now();
    let before = tally.replies.load(Relaxed);
    sleep(Duration::from_millis(fastrand::u64(1000..1200))).await;
    let replies = (tally.replies.load(Relaxed) - before) as f64;
    let request_time = began.elapsed().as_secs_f64() * 1e3 * scenario.sessions as f64 / replies;
    let victims = servers[0].count().await;
    assert!(times.is_empty(), "sessions failed over before the fault");

    for _ in 0..scenario.opening {
        tasks.spawn(newcomer.clone().work(route.clone()));
    }
    let struck = Instant::now();
    let mut took = Vec::new();
    servers[0].signal(scenario.signal);
    for _ in 0..victims {
        let at = timeout_at((struck + GIVE_UP).into(), times.recv()).await;
        took.push(at.map_or(GIVE_UP, |at| at.unwrap() - struck).as_secs_f64() * 1e3);
    }
    table.add("ms until working again, p50", who, quantile(&took, 0.5));
    table.add("ms until working again, p99", who, quantile(&took, 0.99));
    if scenario.pause.is_zero() {
        table.add("ms that a request took before", who, request_time);
        table.add("p99 in such requests", who, quantile(&took, 0.99) / request_time);
    }
    table.add("requests failed", who, tally.failures.load(Relaxed) as f64);
    tasks.shutdown().await;
}

impl Worker {
    async fn work(self, route: Route) {
        match route {
            Route::Zklb(client) => self.through_zklb(client).await,
            Route::Proxy(port) => self.through_proxy(port).await,
        }
    }

    async fn through_zklb(mut self, client: Client) {
        let (session, mut events) = client.connect_with_events().await.unwrap();
        let mut pause = self.opened();
        loop {
            let is_resumed = |event| matches!(event, Some(Event::Resumed { .. }));
            let mut resumed = interrupts(pause, events.recv()).await.is_some_and(is_resumed);
            let is_answered = session.call(Request::idempotent(PAYLOAD)).await.is_ok();
            // The session has sent its request again, so this reply is the new server's.
            while let Some(event) = events.recv().now_or_never() {
                resumed |= is_resumed(event);
            }
            pause = self.called(is_answered, resumed);
        }
    }

    async fn through_proxy(mut self, port: u16) {
        let mut connection = Redialer::connect(port, self.scenario.heartbeat).await;
        let mut pause = self.opened();
        loop {
            let mut is_lost = interrupts(pause, connection.failure()).await.is_some();
            if is_lost {
                connection.redial().await;
            }
            while connection.call(PAYLOAD).await.is_err() {
                connection.redial().await;
                is_lost = true;
            }
            pause = self.called(true, is_lost);
        }
    }

    /// Returns the pause before the first request, which keeps sessions from sending in step.
    fn opened(&self) -> Duration {
        self.tally.opened.fetch_add(1, Relaxed);
        (self.scenario.pause + round_trip()).mul_f64(fastrand::f64())
    }

    /// Returns the pause before the next request.
    fn called(&mut self, is_answered: bool, has_failed_over: bool) -> Duration {
        if is_answered { &self.tally.replies } else { &self.tally.failures }.fetch_add(1, Relaxed);
        if let Some(works_again) = self.works_again.take_if(|_| is_answered && has_failed_over) {
            let _ = works_again.send(Instant::now());
        }
        self.scenario.pause
    }
}

/// Waits for `pause`, unless `event` comes first. A pause of zero uses no timer, which would round it up to a
/// millisecond.
async fn interrupts<T>(pause: Duration, event: impl Future<Output = T>) -> Option<T> {
    if pause.is_zero() { None } else { timeout(pause, event).await.ok() }
}
