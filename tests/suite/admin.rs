//! `--admin` and `--log-format json`.

use std::collections::BTreeSet;

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use zklb_client::Client;
use zklb_localzk::free_port;
use zklb_testkit::http::{get, metric, request};
use zklb_testkit::{Cluster, Process, Signal, WorkServer, binary, eventually, eventually_eq};

async fn readiness(port: u16) -> (u16, String) {
    assert_eq!(get(port, "/healthz").await, (200, "ok\n".into()));
    get(port, "/readyz").await
}

async fn becomes(port: u16, status: u16, why: &str) {
    eventually(&format!("{status} {why}"), async || {
        let answer = readiness(port).await;
        answer.0 == status && answer.1.contains(why)
    })
    .await;
}

#[tokio::test]
async fn metrics_count_sessions_refusals_requests_and_failovers() {
    let cluster = Cluster::shared().await;
    let [first, runner] = [(); 2].map(|()| free_port().unwrap());
    let capped = cluster.server(&format!("--max-connections 3 --weight 2 --admin {first}")).await;
    let holder = cluster.runner(4, &format!("--rate 20 --admin localhost:{runner}"));
    holder.logs("all servers full").await;
    let service = &format!(r#"service="{}""#, cluster.name);

    assert_eq!(metric(first, "zklb_server_sessions", &[service]).await, 3.0);
    assert_eq!(metric(first, "zklb_server_sessions_opened_total", &[]).await, 3.0);
    assert_eq!(metric(first, "zklb_server_max_sessions", &[]).await, 3.0);
    assert_eq!(metric(first, "zklb_server_weight", &[]).await, 2.0);
    for (port, side) in [(first, "server"), (runner, "client")] {
        let refusals = &format!("zklb_{side}_refusals_total");
        assert!(metric(port, refusals, &[r#"reason="full""#]).await >= 1.0);
        assert_eq!(metric(port, refusals, &[r#"reason="above_ceiling""#]).await, 0.0);
        let timed = &format!("zklb_{side}_request_duration_seconds_count");
        eventually("timed requests", async || metric(port, timed, &[]).await > 10.0).await;
    }

    let spare = cluster.server("").await;
    spare.holds(1).await;
    drop(capped);
    holder.fails_over(3).await;
    let on_spare = &format!(r#"server="{}""#, spare.address());
    assert_eq!(metric(runner, "zklb_client_sessions", &[on_spare]).await, 4.0);
    assert_eq!(metric(runner, "zklb_client_failovers_total", &[r#"cause="broken""#]).await, 3.0);
    assert_eq!(metric(runner, "zklb_client_failover_duration_seconds_count", &[]).await, 3.0);
    assert_eq!(metric(runner, "zklb_client_request_failures_total", &[]).await, 0.0);
    holder.finish_unharmed().await;
}

#[tokio::test]
async fn the_catalogue_lists_exactly_the_metrics_that_are_served() {
    let cluster = Cluster::shared().await;
    let [server, runner] = [(); 2].map(|()| free_port().unwrap());
    let _server = cluster.server(&format!("--admin {server} --balance work")).await;
    // With an idle session, the server would have no figure of work.
    let of_server = get(server, "/metrics").await.1;
    let holder = cluster.runner(1, &format!("--admin {runner}"));
    holder.landed().await;

    let text = of_server + &get(runner, "/metrics").await.1;
    let served = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let rows = include_str!("../../docs/reference/metrics.md").lines().filter_map(|row| {
        let mut cells =
            row.strip_prefix("| `").filter(|row| row.starts_with("zklb_"))?.split(" | ");
        Some((cells.next()?.split(['{', '`']).next()?, cells.next()?))
    });
    assert_eq!(BTreeSet::from_iter(served), BTreeSet::from_iter(rows));
}

#[tokio::test]
async fn readiness_waits_for_zookeeper_once_and_then_outlasts_it() {
    let mut cluster = Cluster::start(1).await;
    let [server, runner] = [(); 2].map(|()| free_port().unwrap());
    cluster.ensemble.nodes_mut()[0].kill();
    let _server = cluster.server_on(free_port().unwrap(), &format!("--admin {server}")).await;
    let holder = cluster.runner(2, &format!("--admin {runner}"));
    holder.logs("metrics at").await;
    becomes(server, 503, "not registered").await;
    becomes(runner, 503, "no list of servers").await;
    let age = async || metric(runner, "zklb_client_directory_age_seconds", &[]).await;
    assert_eq!(age().await, f64::INFINITY);

    for connected in [1.0, 0.0, 1.0] {
        if connected == 1.0 {
            cluster.ensemble.revive().await.unwrap();
            holder.landed().await;
            eventually_eq("the directory's age", 0.0, age).await;
        } else {
            cluster.ensemble.nodes_mut()[0].kill();
            eventually("the directory to age", async || age().await > 1.0).await;
        }
        for (port, side) in [(server, "server"), (runner, "client")] {
            let name = &format!("zklb_{side}_zookeeper_connected");
            eventually_eq(name, connected, async || metric(port, name, &[]).await).await;
            assert_eq!(readiness(port).await.0, 200);
        }
    }
}

#[tokio::test]
async fn a_standby_is_healthy_but_not_ready() {
    let cluster = Cluster::shared().await;
    let admin = free_port().unwrap();
    let leader = cluster.server("--ha").await;
    let _standby = cluster.server_on(free_port().unwrap(), &format!("--ha --admin {admin}")).await;
    becomes(admin, 503, "standing by").await;
    leader.signal(Signal::TERM);
    becomes(admin, 200, "ok").await;
}

#[tokio::test]
async fn idle_and_rude_connections_to_the_admin_port_cost_nothing() {
    let admin = free_port().unwrap();
    let server = WorkServer::unregistered(&format!("--admin {admin}")).await;
    let mut idle = Vec::new();
    for _ in 0..40 {
        idle.push(TcpStream::connect(("127.0.0.1", admin)).await.unwrap());
    }
    idle[39].write_all(b"\x16\x03\x01 not HTTP\r\n\r\n").await.unwrap();
    assert_eq!(get(admin, "/healthz").await.0, 200);
    assert_eq!(idle[0].read(&mut [0]).await.unwrap(), 0);

    assert_eq!(get(admin, "/nowhere").await.0, 404);
    assert_eq!(request("POST", admin, "/metrics", "x".into()).await.0, 405);
    let session = Client::new(vec![server.address()]).connect().await.unwrap();
    assert_eq!(session.call("still here").await.unwrap(), "still here");
}

#[tokio::test]
async fn every_line_of_a_json_log_is_json_the_last_word_too() {
    let mut runner = binary("client-runner");
    let nobody = format!("127.0.0.1:{}", free_port().unwrap());
    runner.args(["--log-format", "json", "--connect-timeout", "500ms", "--servers", &nobody]);
    let mut runner = Process::spawn(&mut runner);
    assert_eq!(runner.exit().await.code(), Some(1));

    let lines: Vec<Value> = runner.stderr().lines().map(|line| line.parse().unwrap()).collect();
    let [first, .., last] = &lines[..] else { panic!("{lines:?}") };
    assert!(first["level"] == "WARN" && first["timestamp"].is_string(), "{first}");
    assert_eq!(last["level"], "ERROR");
    assert!(last["message"].as_str().unwrap().starts_with("never got a session"));
}
