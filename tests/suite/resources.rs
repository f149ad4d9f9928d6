//! Many sessions, few descriptors and idle processors, as the kernel sees them.

use std::process::Command;
use std::time::Duration;

use tokio::time::sleep;
use zklb_client::Client;
use zklb_localzk::free_port;
use zklb_testkit::procfs::{cpu_time, established, limit_descriptors};
use zklb_testkit::{Cluster, Process, Runner, WorkServer, binary, eventually_eq};

/// A `work-server` that a shell starts after `ulimit` with these arguments.
async fn server_under(cluster: &Cluster, ulimit: &str) -> WorkServer {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!(r#"ulimit {ulimit} && exec "$@""#), "sh"]);
    shell.arg(binary("work-server").get_program()).args([
        "--zk",
        &cluster.zk,
        "--service",
        &cluster.name,
    ]);
    WorkServer::start(shell, free_port().unwrap()).await
}

/// Checks that each process uses under a tenth of a core for `period`. One that spins would use all of it.
pub(crate) async fn stay_idle(processes: &[&Process], period: Duration) {
    let before: Vec<_> = processes.iter().map(|process| cpu_time(process)).collect();
    sleep(period).await;
    for (process, before) in processes.iter().zip(before) {
        assert!(cpu_time(process) - before < period / 10, "{:?}", cpu_time(process) - before);
    }
}

#[tokio::test]
#[ignore = "it needs the machine to itself, so scripts/test runs it last"]
async fn a_server_started_with_the_usual_soft_limit_holds_fifteen_thousand_sessions() {
    let cluster = Cluster::shared().await;
    let servers = [server_under(&cluster, "-Sn 1024").await];
    servers[0].logs("registered as").await;
    let cap = cluster.records().await[0].0["zklb"]["max_connections"].as_u64().unwrap();
    assert!(cap >= 15_000, "this test needs a hard limit of 16384 open files (ulimit -Hn)");

    let runner = cluster.runner(15_000, "--rate 0 --heartbeat 30s");
    runner.landed().await;
    cluster.settles(&servers, 15_000).await;
    eventually_eq("the kernel's count", 15_000, async || established(servers[0].port)).await;
    assert_eq!(runner.finish().await["failovers"], 0);
    cluster.settles(&servers, 0).await;
}

#[tokio::test]
async fn a_server_short_of_descriptors_says_full_and_can_still_reach_zookeeper() {
    let mut cluster = Cluster::start(1).await;
    let servers = [server_under(&cluster, "-n 128").await];
    let runner = cluster.runner(200, "--rate 5");
    runner.logs("all servers full").await;
    cluster.settles(&servers, 70).await;

    cluster.ensemble.nodes_mut()[0].kill();
    cluster.ensemble.revive().await.unwrap();
    servers[0].logs("reconnected to ZooKeeper").await;
    assert_eq!(runner.finish_unharmed().await["failovers"], 0);
}

#[tokio::test]
async fn a_client_short_of_descriptors_keeps_what_it_has_and_says_why() {
    let first = WorkServer::unregistered("--max-connections 10").await;
    let second = free_port().unwrap();
    let runner = Runner::fixed(&format!("{},127.0.0.1:{second}", first.address()), 20, "--rate 10");
    runner.prints("10 of 20").await;

    limit_descriptors(&runner, Some(3));
    let mut command = binary("work-server");
    command.args(["--zk", &format!("127.0.0.1:{}", free_port().unwrap())]);
    let _second = WorkServer::start(command, second).await;
    runner.logs("Too many open files").await;
    limit_descriptors(&runner, None);
    runner.landed().await;
    assert_eq!(runner.finish_unharmed().await["failovers"], 0);
}

#[tokio::test]
async fn a_long_outage_is_idle_even_when_connecting_fails_at_once() {
    let mut cluster = Cluster::start(1).await;
    cluster.session_timeout = "1s";
    let servers = cluster.servers(2).await;
    let runner = cluster.runner(4, "--rate 1");
    runner.landed().await;

    // Without descriptors, or without a route, the ZooKeeper client left to itself would spin.
    limit_descriptors(&servers[0], Some(3));
    cluster.ensemble.nodes_mut()[0].kill();
    let client = Client::new(vec![servers[0].address()]);
    let latecomer = tokio::spawn(async move {
        loop {
            if let Ok(session) = client.connect().await {
                return session;
            }
        }
    });
    servers[0].logs("cannot accept connections").await;
    stay_idle(&[&servers[0], &servers[1], &runner], Duration::from_secs(10)).await;

    limit_descriptors(&servers[0], None);
    cluster.ensemble.revive().await.unwrap();
    let _session = latecomer.await.unwrap();
    cluster.settles(&servers, 5).await;
    assert_eq!(runner.finish_unharmed().await["failovers"], 0);
}
