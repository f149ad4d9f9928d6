//! What ten times the sessions, the servers or the clients cost.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;
use zklb_client::{Client, Session};
use zklb_testkit::procfs::{cpu_time_of, descriptors, resident, thread_time};
use zklb_testkit::{Cluster, Runner, WorkServer, spread};

use crate::bare;
use crate::effort::rounds;
use crate::sessions::free_ports_at_once;
use crate::table::Table;

/// The time over which idle cost is measured, which is three default heartbeats.
const IDLE: Duration = Duration::from_secs(6);
const GROWTH: &str = "KiB of growth per session";
const ALL_PARTIES: &str = "µs of all parties' CPU to open a session";
const IDLE_COST: &str = "µs of the servers' CPU per idle session and second";

/// Opens the sessions one by one, and makes a request on each.
pub async fn open(client: &Client, count: usize) -> Vec<Session> {
    let mut sessions = Vec::new();
    for _ in 0..count {
        let session = sessions.push_mut(client.connect().await.unwrap());
        session.call(&[0; 64][..]).await.unwrap();
    }
    sessions
}

fn busy(servers: &[WorkServer]) -> Duration {
    servers.iter().map(|server| thread_time(server)).sum()
}

/// The share of a core that `clock` counts while nothing is asked of anybody.
async fn at_rest(clock: impl Fn() -> Duration) -> f64 {
    let began = Instant::now();
    let used = clock();
    sleep(IDLE).await;
    (clock() - used).div_duration_f64(began.elapsed())
}

pub async fn sessions() -> Table {
    let mut table = Table::new("idle sessions on one server, on the default heartbeat");
    let cluster = Cluster::start(1).await;
    for _ in rounds(5) {
        for (who, count) in [("15,000 sessions", 15_000), ("1,500 sessions", 1_500)] {
            let servers = cluster.servers(1).await;
            let client = Client::new(vec![servers[0].address()]);
            let before = resident(&servers[0]);
            let sessions = open(&client, count).await;
            let opening = busy(&servers).as_secs_f64();
            let share = at_rest(|| busy(&servers)).await;
            assert_eq!(servers[0].count().await as usize, count);
            table.add("% of a core at rest", who, share * 100.0);
            table.add(IDLE_COST, who, share * 1e6 / count as f64);
            table.add("µs of the server's CPU to open one", who, opening * 1e6 / count as f64);
            table.add(GROWTH, who, (resident(&servers[0]) - before) as f64 / 1024.0 / count as f64);
            join_all(sessions.into_iter().map(Session::close)).await;
        }
        let server = bare::start_ponging().await;
        let who = "bare tokio, 15,000";
        let client = Client::new(vec![server.address()]);
        let before = resident(&server);
        let mut sessions = Vec::new();
        for _ in 0..15_000 {
            sessions.push(client.connect().await.unwrap());
        }
        table.add(IDLE_COST, who, at_rest(|| thread_time(&server)).await * 1e6 / 15_000.0);
        table.add(GROWTH, who, (resident(&server) - before) as f64 / 1024.0 / 15_000.0);
        join_all(sessions.into_iter().map(Session::close)).await;
    }
    table
}

/// What `client-runner` holds for an idle session, once each has made a request.
pub async fn memory() -> Table {
    let mut table = Table::new("client-runner with 15,000 sessions on 4 servers, over one with 1");
    free_ports_at_once();
    let cluster = Cluster::start(1).await;
    let _servers = cluster.servers(4).await;
    for _ in rounds(3) {
        for (who, rate) in [("no requests", 0.0), ("a request every 4 s", 0.25)] {
            let runners = [1, 15_000].map(|count| cluster.runner(count, &format!("--rate {rate}")));
            join_all(runners.iter().map(Runner::landed)).await;
            sleep(IDLE).await;
            let growth = resident(&runners[1]) - resident(&runners[0]);
            table.add(GROWTH, who, growth as f64 / 1024.0 / 15_000.0);
        }
    }
    table
}

pub async fn large() -> Table {
    const PROCESSES: u32 = 4;
    let mut table = Table::new("4 processes open all their sessions at once");
    free_ports_at_once();
    let cluster = Cluster::start(1).await;
    let zookeeper = || cpu_time_of(cluster.ensemble.nodes()[0].pid().unwrap());
    // With the long heartbeat, no session pings before the last has landed.
    let fleets = [
        ("50,000 on 60", 60, 50_000, "2s"),
        ("5,000 on 6", 6, 5_000, "2s"),
        ("50,000 on 60, no pings", 60, 50_000, "60s"),
        ("50,000 on 6, no pings", 6, 50_000, "60s"),
        ("5,000 on 60", 60, 5_000, "2s"),
    ];
    for _ in rounds(3) {
        for (who, count, sessions, heartbeat) in fleets {
            let flags = format!("--rate 0 --heartbeat {heartbeat}");
            let servers = cluster.servers(count).await;
            let began = Instant::now();
            let before = busy(&servers) + zookeeper();
            let start = |_| cluster.runner(sessions / PROCESSES, &flags);
            let runners = Vec::from_iter((0..PROCESSES).map(start));
            let counts = async || join_all(servers.iter().map(WorkServer::count)).await;
            let held = || runners.iter().map(|it| descriptors(it) as u32).sum::<u32>();
            while held() < sessions || counts().await.iter().sum::<u32>() < sessions {
                assert!(began.elapsed() < Duration::from_secs(120), "{who} did not land");
                sleep(began.elapsed() / 20).await;
            }
            let clients: Duration = runners.iter().map(|runner| thread_time(runner)).sum();
            let cpu = clients + busy(&servers) + zookeeper() - before;
            table.add("s to land", who, began.elapsed().as_secs_f64());
            table.add(ALL_PARTIES, who, cpu.as_secs_f64() * 1e6 / f64::from(sessions));
            table.add("most minus fewest", who, spread(&counts().await).into());
            drop((runners, servers));
            cluster.clear().await;
        }
    }
    table
}

pub async fn servers() -> Table {
    const EACH: usize = 100;
    let mut table = Table::new("100 sessions for each server, from one client");
    let cluster = Cluster::start(1).await;
    let zookeeper = || cpu_time_of(cluster.ensemble.nodes()[0].pid().unwrap());
    let ours = || cpu_time_of(std::process::id());
    for _ in rounds(5) {
        for (who, count) in [("100 servers", 100), ("10 servers", 10)] {
            let servers = cluster.servers(count).await;
            cluster.settles(&servers, 0).await;
            let client = Client::new(cluster.service());
            let clocks = || [ours(), busy(&servers), zookeeper()];
            let before = clocks();
            let sessions = open(&client, count * EACH).await;
            let each = |time: f64| time * 1e6 / sessions.len() as f64;
            let after = clocks();
            let all = after.iter().sum::<Duration>() - before.iter().sum();
            table.add(ALL_PARTIES, who, each(all.as_secs_f64()));
            let whose = ["the client's", "the servers'", "ZooKeeper's"];
            for ((whose, before), after) in whose.iter().zip(before).zip(after) {
                let measure = format!("µs of {whose} CPU to open a session");
                table.add(&measure, who, each((after - before).as_secs_f64()));
            }
            let (own, theirs) = tokio::join!(at_rest(|| busy(&servers)), at_rest(zookeeper));
            table.add(IDLE_COST, who, each(own));
            table.add("µs of ZooKeeper's CPU per idle session and second", who, each(theirs));
            join_all(sessions.into_iter().map(Session::close)).await;
            client.close().await;
            drop(servers);
            cluster.clear().await;
        }
    }
    table
}

pub async fn clients() -> Table {
    let mut table =
        Table::new("idle clients, each with a session and a ZooKeeper session, 8 servers");
    let cluster = Cluster::start(1).await;
    let _servers = cluster.servers(8).await;
    let counters = [
        ("records that ZooKeeper reads a second", "zk_cnt_services_read_per_namespace"),
        ("requests to ZooKeeper a second, pings included", "zk_packets_received"),
    ];
    let read = async || join_all(counters.map(|(_, name)| cluster.metric(name))).await;
    for _ in rounds(5) {
        for (who, count) in [("300 clients", 300), ("30 clients", 30)] {
            let mut clients = Vec::new();
            let mut sessions = Vec::new();
            for _ in 0..count {
                sessions.extend(open(clients.push_mut(Client::new(cluster.service())), 1).await);
            }
            sleep(Duration::from_secs(2)).await;
            let before = read().await;
            sleep(IDLE).await;
            for (((measure, _), before), after) in counters.iter().zip(before).zip(read().await) {
                table.add(measure, who, (after - before) as f64 / IDLE.as_secs_f64());
            }
            join_all(clients.iter().map(Client::close)).await;
        }
    }
    table
}
