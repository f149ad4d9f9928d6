//! A storm of sessions, from one process or from many that know nothing of each other.

use std::future::pending;
use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::task::JoinSet;
use tokio::time::sleep;
use zklb_client::{Client, Service};
use zklb_net::sys::unix_time;
use zklb_testkit::{Cluster, Process, WorkServer, eventually_eq, spread};
use zklb_zk::{Config, ZooKeeper};

use crate::effort::rounds;
use crate::haproxy::HaProxy;
use crate::minimum;
use crate::network::{far_servers, far_zookeeper};
use crate::redialer::Redialer;
use crate::sessions::free_ports_at_once;
use crate::table::Table;

/// The argument that makes the benchmark's own executable a client of a storm.
pub const ROLE: &str = "land";
const SESSIONS: usize = 2000;
const LANDED: &str = "ms to land, from process start";

pub async fn run(processes: usize, servers: usize) -> Table {
    let mut table =
        Table::new(format!("2,000 sessions land on {servers} servers, from {processes}"));
    free_ports_at_once();
    let cluster = Cluster::start(1).await;
    let servers = far_servers(&cluster, servers, "--no-rebalance").await;
    let proxies = join_all((0..processes).map(|_| HaProxy::plain(&servers))).await;
    let zk = far_zookeeper(&cluster);
    let each = SESSIONS / processes;
    let direct = |way: &str| vec![format!("{way} {each} {zk} {}", cluster.name); processes];
    let proxied = proxies.iter().map(|proxy| format!("proxy {each} {}", proxy.address.port()));
    let caches = TempDir::new().unwrap();
    let cached = direct("zklb").into_iter().enumerate();
    let cached = cached.map(|(number, it)| format!("{it} {}/{number}", caches.path().display()));
    let cached = Vec::from_iter(cached);
    let writers = start(&cached).await;
    eventually_eq("the cache files", processes, async || caches.path().read_dir().unwrap().count())
        .await;
    sleep(Duration::from_secs(1)).await;
    drop(writers);
    let mut contenders = vec![
        ("zklb", direct("zklb")),
        ("HAProxy", proxied.collect()),
        ("zklb with a cache file", cached),
    ];
    contenders.extend((processes > 1).then(|| ("the published minimum", direct("minimum"))));
    for _ in rounds(9) {
        for (who, clients) in &contenders {
            cluster.settles(&servers, 0).await;
            let began = unix_time();
            let (_clients, done_at) = start(clients).await;
            table.add(LANDED, who, (done_at - began).as_secs_f64() * 1e3);
            table.add("most minus fewest", who, spread(&counts(&servers).await).into());
        }
        cluster.settles(&servers, 0).await;
        let (_, took) = start(&direct("zookeeper")).await;
        table.add(LANDED, "opening ZooKeeper alone", took.as_secs_f64() * 1e3);
    }
    table
}

/// Starts a client for each line of arguments, and returns the latest of the times that they print.
async fn start(clients: &[String]) -> (Vec<Process>, Duration) {
    let spawn = |arguments: &String| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        Process::spawn(command.arg(ROLE).args(arguments.split(' ')))
    };
    let clients = Vec::from_iter(clients.iter().map(spawn));
    let mut latest = Duration::ZERO;
    for client in &clients {
        client.prints("\n").await;
        latest = latest.max(Duration::from_micros(client.stdout().trim().parse().unwrap()));
    }
    (clients, latest)
}

/// The servers' own counts, once the last seats have been given back.
async fn counts(servers: &[WorkServer]) -> Vec<u32> {
    let mut counts = Vec::new();
    eventually_eq("the sessions", SESSIONS as u32, async || {
        counts = join_all(servers.iter().map(WorkServer::count)).await;
        counts.iter().sum::<u32>()
    })
    .await;
    counts
}

/// Opens its sessions all at once, prints when it had them all, and holds them.
pub async fn client(arguments: &[&str]) -> ! {
    let count = arguments[1].parse().unwrap();
    let mut landing = JoinSet::new();
    let mut time = None;
    match *arguments {
        ["zklb", _, zk, name, ref cache_file @ ..] => {
            let builder = Client::builder(Service::new(zk, name).unwrap());
            let client = cache_file.iter().fold(builder, |it, path| it.cache_file(path)).build();
            for client in vec![client; count] {
                landing.spawn(async move {
                    let session = client.connect().await.unwrap();
                    tokio::spawn(async move { (pending::<()>().await, session) });
                });
            }
        }
        ["proxy", _, port] => {
            for port in vec![port.parse().unwrap(); count] {
                landing.spawn(async move {
                    let mut connection = Redialer::connect(port, Duration::from_secs(2)).await;
                    tokio::spawn(async move { connection.failure().await });
                });
            }
        }
        ["minimum", _, zk, name] => minimum::land(Service::new(zk, name).unwrap(), count).await,
        ["zookeeper", _, zk, _] => {
            let began = Instant::now();
            ZooKeeper::open(Config::new(zk.parse().unwrap())).connected().await;
            time = Some(began.elapsed());
        }
        _ => panic!("no such client: {arguments:?}"),
    }
    landing.join_all().await;
    println!("{}", time.unwrap_or_else(unix_time).as_micros());
    pending().await
}
