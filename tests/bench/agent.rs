//! What an agent with many services costs at rest, and how long it takes to start, reload and stop.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use zklb_localzk::free_port;
use zklb_testkit::procfs::{resident, thread_time};
use zklb_testkit::{
    Cluster, Greeter, Signal, Upgradable, eventually_eq, forwarder_table, listener_table,
    observer_table,
};

use crate::effort::{effort, rounds};
use crate::table::{Table, milliseconds};

const MOST_SERVICES: usize = 300;
const SETTLING: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Listener,
    Forwarder,
    Observer,
}

pub async fn run() -> Table {
    use Role::*;
    let mut table = Table::new("one idle agent with the default checks");
    let cluster = Cluster::start(1).await;
    let programs = Greeter::many(MOST_SERVICES).await;
    let mixes: [(_, &[_], _); 4] = [
        ("100 observers", &[Observer], 100),
        ("10 observers", &[Observer], 10),
        ("300 observers", &[Observer], MOST_SERVICES),
        ("100 of the three roles", &[Listener, Forwarder, Observer], 100),
    ];
    for round in rounds(3) {
        for (mix, (name, roles, services)) in mixes.into_iter().enumerate() {
            let mut config = String::new();
            let mut folders = Vec::new();
            for (number, (program, role)) in
                programs[..services].iter().zip(roles.iter().cycle()).enumerate()
            {
                let service = format!("s-{round}-{mix}-{number}");
                let port = free_port().unwrap();
                config += &match role {
                    Listener => listener_table(&service, port),
                    Forwarder => forwarder_table(&service, port, program.port),
                    Observer => observer_table(&service, program.port),
                };
                if *role == Listener {
                    list_server(&cluster, &service, program.port).await;
                }
                folders.push(format!("/services/{service}"));
            }
            measure(&mut table, name, &cluster, &config, &folders).await;
        }
    }
    table
}

/// Gives a listener a server to know of, with no process or session behind its record.
async fn list_server(cluster: &Cluster, service: &str, port: u16) {
    let record = serde_json::json!({"address": "127.0.0.1", "port": port});
    cluster.put_record_in(&format!("/services/{service}"), "plain", record).await;
}

async fn measure(
    table: &mut Table,
    name: &str,
    cluster: &Cluster,
    config: &str,
    folders: &[String],
) {
    let sessions = async || cluster.metric("zk_global_sessions").await;
    cluster.observer().await;
    let others = sessions().await;
    let began = Instant::now();
    let mut agent = Upgradable::agent(cluster, config).await;
    for folder in folders {
        cluster.has_children(folder, 1).await;
    }
    table.add("ms from the start until all are listed", name, milliseconds(began));
    sleep(SETTLING).await;

    let idle = Duration::from_secs(effort(10, 3));
    let used = thread_time(&agent);
    sleep(idle).await;
    let share = thread_time(&agent).saturating_sub(used).div_duration_f64(idle);
    table.add("MiB resident", name, resident(&agent) as f64 / f64::from(1 << 20));
    table.add("% of a core", name, 100.0 * share);
    let threads = std::fs::read_dir(format!("/proc/{}/task", agent.pid().as_raw_pid())).unwrap();
    table.add("threads", name, threads.count() as f64);
    table.add("ZooKeeper sessions", name, (sessions().await - others) as f64);

    let changed = format!("drain-timeout = \"9s\"\n{config}");
    for (change, config) in [("no", config), ("every", &changed)] {
        let began = Instant::now();
        agent.reload(config).await.unwrap();
        table.add(
            &format!("ms for a reload that changes {change} role"),
            name,
            milliseconds(began),
        );
    }
    let began = Instant::now();
    agent.upgrade().await;
    table.add("ms for an upgrade", name, milliseconds(began));

    let began = Instant::now();
    agent.signal(Signal::TERM);
    assert!(agent.exit().await.success());
    table.add("ms to stop", name, milliseconds(began));
    eventually_eq("ZooKeeper's sessions", others, sessions).await;
}
