//! Replacing a relay under its streams, beside a reload of HAProxy.

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Resource, getrlimit};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep};
use tokio_util::sync::CancellationToken;
use zklb_localzk::free_port;
use zklb_testkit::procfs::{proportional_memory_of, with_children};
use zklb_testkit::{Cluster, Process, Program, Signal, Upgradable, eventually};

use crate::effort::rounds;
use crate::sessions::free_ports_at_once;
use crate::table::Table;
use crate::{bare, haproxy};

const STREAMS: usize = 10_000;
/// A relay needs two descriptors for each stream, and this many more for new connections and for itself.
const SPARE_DESCRIPTORS: usize = 800;
const UPGRADES: usize = 20;
/// The number of busy streams. They are spread evenly, from the oldest on.
const PROBES: usize = 20;
/// The most idle streams that wake around one upgrade.
const WAKING: u32 = 200;
/// The number of streams that reconnect before each upgrade, which is why every old worker of HAProxy has some.
const TURNOVER: usize = 50;
/// The pause between the echoes of a busy stream, and between new connections.
const GAP: Duration = Duration::from_millis(5);
/// How long the probes run before and after an upgrade.
const MARGIN: Duration = Duration::from_millis(100);

enum Relay<'a> {
    Ours(Upgradable<'a>),
    HaProxy(Program),
}

impl Relay<'_> {
    async fn upgrade(&mut self) {
        match self {
            Self::Ours(relay) => _ = relay.upgrade().await,
            Self::HaProxy(master) => {
                let loads = || master.stderr().matches("Loading success").count();
                eventually("HAProxy to load", async || loads() > 0).await;
                let earlier = loads();
                master.signal(Signal::USR2);
                eventually("HAProxy to reload", async || loads() > earlier).await;
            }
        }
    }

    fn process(&self) -> &Process {
        match self {
            Self::Ours(relay) => relay,
            Self::HaProxy(master) => master,
        }
    }
}

pub async fn run() -> Table {
    free_ports_at_once();
    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX) as usize;
    let streams = STREAMS.min((limit - SPARE_DESCRIPTORS) / 2);
    let bound = if streams < STREAMS { ", as the limit on open files allows," } else { "" };
    let mut table = Table::new(format!(
        "{streams} streams{bound} and 200 new connections a second, through {UPGRADES} upgrades"
    ));
    let cluster = Cluster::start(1).await;
    for round in rounds(3) {
        let program = bare::start().await;
        let port = free_port().unwrap();
        let service = format!("--service listener-{round}");
        let observer = cluster.observe(program.port, &service).await;
        let flags = format!("{service} --listen {port}");
        let listener = Upgradable::start(&cluster, "client-runner", &flags).await;
        measure(&mut table, "zklb, listener", Relay::Ours(listener), port, streams).await;
        drop(observer);

        // The master passes the listening socket on, so no connection is refused. Old workers keep their streams.
        let global = format!("master-worker\nmaxconn {}", streams + 300);
        let master = haproxy::run([program.port], &global, "").await;
        let port = master.port;
        measure(&mut table, "HAProxy, reload", Relay::HaProxy(master), port, streams).await;

        let port = free_port().unwrap();
        let flags =
            format!("--service forwarder-{round} --forward {} --plain --port {port}", program.port);
        let forwarder = Upgradable::start(&cluster, "work-server", &flags).await;
        forwarder.logs("registered as").await;
        measure(&mut table, "zklb, forwarder", Relay::Ours(forwarder), port, streams).await;
    }
    table
}

async fn measure(table: &mut Table, name: &str, mut relay: Relay<'_>, port: u16, count: usize) {
    let mut busy = Vec::new();
    let mut idle = VecDeque::new();
    for _ in 0..PROBES {
        busy.push(open(port).await);
        for _ in 1..count / PROBES {
            idle.push_back(open(port).await);
        }
    }
    add_footprint(table, name, &relay, "before the upgrades");
    for _ in 0..UPGRADES {
        for _ in 0..TURNOVER {
            idle.pop_front();
            idle.push_back(open(port).await);
        }
        let [stream, woken, connection] =
            longest_waits(&mut busy, idle.make_contiguous(), port, relay.upgrade()).await;
        table.add("longest echo on a busy stream in an upgrade, ms", name, stream);
        table.add("longest echo on a stream that was idle, ms", name, woken);
        table.add("longest wait of a new connection in an upgrade, ms", name, connection);
        let [stream, ..] = longest_waits(&mut busy, idle.make_contiguous(), port, async {}).await;
        table.add("longest echo on a busy stream between upgrades, ms", name, stream);
        idle.rotate_left(count / UPGRADES);
    }
    for stream in &mut idle {
        bare::echo(stream).await;
    }
    add_footprint(table, name, &relay, "after the upgrades");
}

async fn open(port: u16) -> TcpStream {
    let mut stream = bare::connect(port).await;
    bare::echo(&mut stream).await;
    stream
}

/// HAProxy's processes share pages, which their resident sizes would count many times.
fn add_footprint(table: &mut Table, name: &str, relay: &Relay, when: &str) {
    let pids = with_children(relay.process());
    let bytes: usize = pids.iter().copied().map(proportional_memory_of).sum();
    table.add(&format!("processes {when}"), name, pids.len() as f64);
    table.add(&format!("MiB (PSS) {when}"), name, bytes as f64 / f64::from(1 << 20));
}

/// The longest echo around `event` on any of `streams`, on the `idle` ones as they wake in turn, and on a new connection.
async fn longest_waits(
    streams: &mut [TcpStream],
    idle: &mut [TcpStream],
    port: u16,
    event: impl Future<Output = ()>,
) -> [f64; 3] {
    let over = CancellationToken::new();
    let event = async {
        sleep(MARGIN).await;
        event.await;
        sleep(MARGIN).await;
        over.cancel();
    };
    let echoes = join_all(streams.iter_mut().map(async |stream| {
        let mut longest = Duration::ZERO;
        while !over.is_cancelled() {
            longest = longest.max(time(bare::echo(stream)).await);
            sleep(GAP).await;
        }
        longest
    }));
    let arrivals = async {
        let mut ticks = interval(GAP);
        let mut connections = JoinSet::new();
        while over.run_until_cancelled(ticks.tick()).await.is_some() {
            connections.spawn(time(open(port)));
        }
        connections.join_all().await
    };
    let wakings = join_all(idle.iter_mut().zip(0..WAKING).map(async |(stream, turn)| {
        let woken = over.run_until_cancelled(sleep(GAP * turn)).await;
        if woken.is_some() { time(bare::echo(stream)).await } else { Duration::ZERO }
    }));
    let ((), echoes, wakings, arrivals) = tokio::join!(event, echoes, wakings, arrivals);
    let longest = |times: Vec<Duration>| times.into_iter().max().unwrap().as_secs_f64() * 1e3;
    [echoes, wakings, arrivals].map(longest)
}

async fn time<T>(work: impl Future<Output = T>) -> Duration {
    let began = Instant::now();
    work.await;
    began.elapsed()
}
