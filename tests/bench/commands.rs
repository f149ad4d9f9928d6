//! How long an operator waits for each command and for the page, in a usual fleet and in much larger ones.

use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::json;
use tokio::task::block_in_place;
use zklb_localzk::free_port;
use zklb_testkit::http::get;
use zklb_testkit::{Browser, Cluster, Process, Upgradable, binary, eventually};

use crate::bare;
use crate::effort::rounds;
use crate::table::{Table, milliseconds};

const COMMANDS: [&str; 9] = [
    "status",
    "status --json",
    "config set rebalance-rate=50",
    "config get",
    "drain SERVER",
    "undrain SERVER",
    "lock /locks/bench -- true",
    "elect /elections/bench -- true",
    "locks /locks/bench",
];

pub async fn run() -> Table {
    let mut table = Table::new("ms from start to exit, or until the answer is whole");
    for (who, servers, streams) in [
        ("1,000; 9,000", 1000, 9000),
        ("100; 1,000", 100, 1000),
        ("10 servers; 100 streams", 10, 100),
    ] {
        let cluster = Cluster::start(1).await;
        let real = cluster.server("").await;
        for number in 1..servers {
            list_server(&cluster, number).await;
        }
        for _ in rounds(10) {
            for command in COMMANDS {
                let arguments = command.replace("SERVER", &real.address().to_string());
                table.add(
                    &format!("zklb {command}"),
                    who,
                    time(cluster.command("zklb", &arguments)),
                );
            }
        }
        dashboard(&mut table, who, &cluster).await;
        connections(&mut table, who, &cluster, streams).await;
    }
    table
}

/// Writes the record of a server that does not run.
async fn list_server(cluster: &Cluster, number: u16) {
    let zklb = json!({"protocol": "zklb/1", "connections": number % 97, "revision": 1});
    let record = json!({"address": "127.0.0.2", "port": 10_000 + number, "zklb": zklb});
    cluster.put_record(&format!("server-{number}"), record).await;
}

async fn dashboard(table: &mut Table, who: &str, cluster: &Cluster) {
    let port = free_port().unwrap();
    let process =
        Process::spawn(&mut cluster.command("zklb", &format!("dashboard --listen {port}")));
    process.prints("http://").await;
    eventually("the first read", async || get(port, "/readyz").await.0 == 200).await;
    let page = Browser::open(port).await;
    for _ in rounds(10) {
        for path in ["/view", "/metrics"] {
            let began = Instant::now();
            assert_eq!(get(port, path).await.0, 200);
            table.add(&format!("the dashboard's {path}"), who, milliseconds(began));
        }
        page.eval("location.reload()").await;
        let shown_at = "document.querySelector('tbody tr')?.offsetHeight && performance.now()";
        let mut shown = None;
        while shown.is_none() {
            shown = page.eval(shown_at).await.as_f64().filter(|at| *at > 0.0);
        }
        table.add("the page, until it shows its servers", who, shown.unwrap());
    }
}

async fn connections(table: &mut Table, who: &str, cluster: &Cluster, count: usize) {
    let program = bare::start().await;
    let port = free_port().unwrap();
    let flags = format!("--service relay --forward {} --plain --port {port}", program.port);
    let forwarder = Upgradable::start(cluster, "work-server", &flags).await;
    forwarder.logs("registered as").await;
    let mut streams = Vec::new();
    for _ in 0..count {
        bare::echo(streams.push_mut(bare::connect(port).await)).await;
    }
    for _ in rounds(10) {
        let mut command = binary("zklb");
        command.args(["connections", "--control"]).arg(forwarder.control());
        table.add("zklb connections", who, time(command));
    }
}

fn time(mut command: Command) -> f64 {
    let began = Instant::now();
    let output = block_in_place(|| command.stdin(Stdio::null()).output()).unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    milliseconds(began)
}
