//! `zklb drain` and `zklb undrain`, and the drain at a signal.

use std::time::Instant;

use serde_json::{Value, json};
use zklb_testkit::{Cluster, Process, Runner, Signal, WorkServer, eventually};

#[tokio::test]
async fn a_drain_keeps_its_pace_and_an_undrain_stops_it() {
    let cluster = Cluster::shared().await;
    let mut servers = vec![cluster.server("--no-rebalance").await];
    let runner = cluster.runner(200, "--no-retry --rate 5");
    cluster.settles(&servers, 200).await;
    servers.push(cluster.server("--no-rebalance").await);

    let began = Instant::now();
    let address = servers[0].address();
    let mut wait =
        Process::spawn(&mut cluster.command("zklb", &format!("drain {address} --rate 20 --wait")));
    eventually("half of them to go", async || servers[0].count().await <= 100).await;
    cluster.zklb(&format!("undrain localhost:{}", address.port())).await.unwrap();
    let allowed = 20.0 * began.elapsed().as_secs_f64() + 2.0;
    let stayed = cluster.settles(&servers, 200).await[0];
    assert!(
        stayed > 0 && f64::from(200 - stayed) <= allowed,
        "{stayed} after {:?}",
        began.elapsed()
    );
    assert_eq!(wait.exit().await.code(), Some(1));
    assert!(wait.stdout().contains("sessions left") && wait.stderr().contains("was undrained"));

    Runner::fixed(&address.to_string(), 1, "--rate 0").landed().await;
    runner.finish_unharmed().await;
}

#[tokio::test]
async fn a_drain_by_id_empties_the_server_and_ends_with_its_restart() {
    let cluster = Cluster::shared().await;
    let mut servers = cluster.servers(2).await;
    let runner = cluster.runner(60, "--no-retry --rate 10");
    cluster.settles(&servers, 60).await;
    let records = cluster.records().await;
    let record = records.iter().find(|(record, _)| record["port"] == servers[0].port).unwrap();
    let id = &record.0["id"].as_str().unwrap()[..8];

    let said = cluster.zklb(&format!("drain {id} --wait")).await.unwrap();
    assert!(said.ends_with(&format!("{} is empty\n", servers[0].address())), "{said}");
    let _newcomers = cluster.runner(10, "--rate 0");
    assert_eq!(cluster.settles(&servers, 70).await, [0, 70]);

    servers[0].signal(Signal::TERM);
    assert!(servers[0].exit().await.success());
    assert_eq!(cluster.children(&format!("/zklb/{}/drain", cluster.name)).await, [""; 0]);
    servers[0] = cluster.server_on(servers[0].port, "").await;
    eventually("it to refill", async || servers[0].count().await >= 34).await;
    runner.finish_unharmed().await;
}

#[tokio::test]
async fn a_kept_drain_outlasts_restarts_and_is_withdrawn_whether_or_not_the_server_is_listed() {
    let cluster = Cluster::shared().await;
    let mut server = cluster.server("").await;
    let port = server.port;
    let address = server.address();
    let orders =
        async |folder: &str| cluster.children(&format!("/zklb/{}/{folder}", cluster.name)).await;
    let stop = async |server: &mut WorkServer| {
        server.signal(Signal::TERM);
        assert!(server.exit().await.success());
    };
    let start = async |flags: &str| {
        let server = cluster.server_on(port, flags).await;
        server.logs("registered as").await;
        (server, cluster.records().await[0].0["enabled"] == true)
    };
    cluster.zklb(&format!("drain {address} --keep --force")).await.unwrap();
    assert_eq!(orders("drain").await.len(), 1, "a server that knows no kept orders needs this one");
    stop(&mut server).await;
    let status = cluster.zklb("status").await.unwrap();
    assert!(status.contains(&format!("kept drain: {address} (not listed)")), "{status}");

    let (mut leader, is_up) = start("--ha").await;
    assert!(is_up);
    stop(&mut leader).await;

    let (mut server, is_up) = start("").await;
    let log = server.stderr();
    let (before_the_record, _) = log.split_once("registered as").unwrap();
    assert!(!is_up && before_the_record.contains("draining, as ordered"), "{log}");
    let status: Value = cluster.zklb("status --json").await.unwrap().parse().unwrap();
    assert_eq!(status["kept_drains"], json!([address.to_string()]));
    let said = cluster.zklb(&format!("undrain {address}")).await.unwrap();
    assert!(said.ends_with("admits sessions again\n"), "{said}");

    cluster.zklb(&format!("drain {address} --keep --force")).await.unwrap();
    server.signal(Signal::KILL);
    server.exit().await;
    cluster.clear().await;
    cluster.zklb(&format!("undrain localhost:{port}")).await.unwrap();
    assert_eq!([orders("drain").await, orders("kept-drain").await], [[""; 0]; 2]);
    assert!(start("").await.1);
}

#[tokio::test]
async fn a_forwarder_whose_program_is_down_is_undrained_by_that_programs_address() {
    let cluster = Cluster::shared().await;
    let mut program = WorkServer::unregistered("").await;
    let forwarder = cluster.forward(program.port, "--check-interval 100ms").await;
    cluster.zklb(&format!("drain {} --keep --force", program.address())).await.unwrap();
    program.signal(Signal::KILL);
    program.exit().await;
    cluster.reaches(forwarder.port, "down").await;

    cluster.zklb(&format!("undrain {}", program.address())).await.unwrap();
    forwarder.logs("the order to drain is withdrawn").await;
}

#[tokio::test]
async fn draining_the_last_server_warns_and_drops_nobody_until_another_comes() {
    let cluster = Cluster::shared().await;
    let last = cluster.server("--drain-timeout 1s").await;
    let runner = cluster.runner(50, "--no-retry --rate 10");
    cluster.settles(std::slice::from_ref(&last), 50).await;

    let drain = format!("drain {} --force --wait --timeout", last.address());
    let mut wait = Process::spawn(&mut cluster.command("zklb", &format!("{drain} 5m")));
    wait.logs("is the last server").await;
    let error = cluster.zklb(&format!("{drain} 200ms")).await.unwrap_err();
    assert!(error.contains("has 50 sessions left after 200ms, and goes on draining"), "{error}");
    last.logs("no other server takes the 50 sessions").await;
    wait.logs("none of the last 50 has moved").await;
    assert_eq!((last.count().await, runner.moves()), (50, 0));

    cluster.server("").await.holds(50).await;
    assert!(wait.exit().await.success());
}

#[tokio::test]
async fn a_stopping_server_moves_its_sessions_without_zookeeper() {
    let mut servers = [WorkServer::unregistered("").await, WorkServer::unregistered("").await];
    let list = format!("{},{}", servers[0].address(), servers[1].address());
    let runner = Runner::fixed(&list, 100, "--no-retry --rate 20");
    runner.landed().await;
    let held = servers[0].count().await;

    servers[0].signal(Signal::TERM);
    assert!(servers[0].exit().await.success());
    servers[1].holds(100).await;
    assert!(!runner.stdout().contains("it is stopping"), "a session broke before it had moved");
    assert_eq!(runner.finish_unharmed().await["moves"], held);
}

#[tokio::test]
async fn a_server_that_cannot_be_drained_is_named_with_the_reason() {
    let cluster = Cluster::shared().await;
    let server = cluster.server("").await;
    cluster.put_record("foreigner", json!({ "address": "127.0.0.1", "port": 1 })).await;
    cluster.put_record("foreigner-2", json!({ "address": "127.0.0.1", "port": 2 })).await;
    for (command, cause) in [
        ("drain 18080", "write host:port, or an id"),
        ("drain 127.0.0.1:3", "127.0.0.1:3 is not a server of"),
        ("drain 127.0.0.1:3 --keep", "--keep too needs a listed one"),
        ("drain 127.0.0.1:3 --timeout 1s", "--timeout needs --wait"),
        ("undrain 127.0.0.1:3", "127.0.0.1:3 is not a server of"),
        ("undrain 0123456789", "\"0123456789\" is not a server of"),
        ("drain 127.0.0.1:1", "takes no orders"),
        ("drain foreigne", "could be any of 2 servers"),
        ("drain 127.0.0.1:1 --rate 0", "from 0.01"),
    ] {
        let error = cluster.zklb(command).await.unwrap_err();
        assert!(error.contains(cause), "{command}: {error}");
    }
    let said = cluster.zklb(&format!("undrain {}", server.address())).await.unwrap();
    assert!(said.contains("was not draining"));
}

#[tokio::test]
async fn an_active_server_is_not_drained_into_an_outage() {
    let cluster = Cluster::shared().await;
    let leader = cluster.server("--ha").await;
    leader.logs("registered as").await;
    let error = cluster.zklb(&format!("drain {}", leader.address())).await.unwrap_err();
    assert!(error.contains("send it SIGTERM"), "{error}");
    cluster.runner(1, "").landed().await;
}
