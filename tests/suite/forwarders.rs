//! `work-server --forward`.

use futures_util::future::join_all;
use tokio::io::AsyncReadExt;
use zklb_client::{Client, ConnectError};
use zklb_localzk::free_port;
use zklb_testkit::http::{get, metric};
use zklb_testkit::{Cluster, Greeter, Signal, WorkServer, eventually, greeted, in_time, spread};

use crate::streams::{counts, echoes, is_reset};

const QUICK_CHECKS: &str = "--check-interval 50ms --check-timeout 10s";

async fn forward_all(cluster: &Cluster, programs: &[Greeter], flags: &str) -> Vec<WorkServer> {
    join_all(programs.iter().map(|program| cluster.forward(program.port, flags))).await
}

#[tokio::test]
async fn streams_that_arrive_at_once_land_evenly_and_never_pass_a_cap() {
    let cluster = Cluster::shared().await;
    let programs = Greeter::many(4).await;
    let forwarders =
        forward_all(&cluster, &programs, "--max-connections 60 --check-interval 1h").await;
    let listeners = join_all((0..4).map(|_| cluster.listener("--connect-timeout 1m"))).await;
    let storm =
        async |streams| join_all((0..streams).map(|n: usize| greeted(listeners[n % 4].port))).await;

    let mut streams = storm(200).await;
    let landed = cluster.settles(&forwarders, 200).await;
    assert!(spread(&landed) <= 8, "{landed:?}");
    assert_eq!(counts(&programs), landed);

    streams.extend(storm(40).await);
    let one_more = tokio::spawn(greeted(listeners[0].port));
    listeners[0].logs("all servers full").await;
    assert_eq!(counts(&programs), [60; 4]);
    let (freed, _) = streams.pop().unwrap().unwrap();
    assert_eq!(one_more.await.unwrap().unwrap().0, freed);
}

#[tokio::test]
async fn a_forwarder_is_enabled_only_while_its_program_is_up() {
    let cluster = Cluster::shared().await;
    let [port, admin] = [(); 2].map(|()| free_port().unwrap());
    let flags = format!("--forward localhost:{port} {QUICK_CHECKS} --admin {admin}");
    let forwarder = cluster.server_on(free_port().unwrap(), &flags).await;
    forwarder.logs("is down, and withdrawn until it passes a check: it refuses connections").await;
    for _ in 0..2 {
        cluster.reaches(forwarder.port, "down").await;
        assert_eq!(cluster.records().await[0].0["enabled"], false);
        assert_eq!(get(admin, "/readyz").await, (503, "its program is down\n".into()));
        assert_eq!(metric(admin, "zklb_server_down", &[]).await, 1.0);

        let _program = Greeter::on("127.0.0.1", port).await;
        assert_eq!(cluster.reaches(forwarder.port, "up").await["protocol"], "zklb-stream/1");
    }
}

#[tokio::test]
async fn a_framed_client_is_told_that_a_forwarder_takes_plain_tcp() {
    let program = Greeter::start().await;
    let forwarder = WorkServer::unregistered(&format!("--forward {}", program.port)).await;
    let client = Client::builder(vec![forwarder.address()])
        .connect_timeout(std::time::Duration::from_secs(2))
        .build();
    let error = client.connect().await.unwrap_err();
    assert!(
        matches!(error, ConnectError::Unavailable { .. }) && error.to_string().contains("--listen"),
        "{error}"
    );
}

#[tokio::test]
async fn streams_are_severed_only_from_a_server_that_is_both_unlisted_and_dead() {
    let mut cluster = Cluster::shared().await;
    let programs = Greeter::many(2).await;
    cluster.session_timeout = "2s";
    let frozen = cluster.forward(programs[0].port, "").await;
    cluster
        .put_record(
            "unlisted",
            serde_json::json!({"address": "127.0.0.1", "port": programs[1].port}),
        )
        .await;
    let listener = cluster.listener("--heartbeat 500ms --policy round-robin").await;
    let mut streams = listener.open(4).await;

    cluster.observer().await.delete(&format!("{}/unlisted", cluster.folder()), None).await.unwrap();
    frozen.signal(Signal::STOP);
    listener
        .logs("has left the directory and fails a check (silent for 1.5s); closing its 2 streams")
        .await;
    for (port, stream) in &mut streams {
        if *port == programs[0].port { is_reset(stream).await } else { echoes(stream).await }
    }
}

#[tokio::test]
async fn streams_stay_through_a_join_and_a_drain_until_a_stopping_server_times_out() {
    let cluster = Cluster::shared().await;
    let programs = Greeter::many(2).await;
    let mut first = cluster.forward(programs[0].port, "--drain-timeout 2s").await;
    let listener = cluster.listener("").await;
    let mut streams = listener.open(20).await;
    let _second = cluster.forward(programs[1].port, "").await;

    let drain = format!("drain {} --wait", first.address());
    let waiting = zklb_testkit::Process::spawn(&mut cluster.command("zklb", &drain));
    waiting.logs("a plain stream stays until its client ends it").await;
    assert!(listener.open(30).await.iter().all(|(port, _)| *port == programs[1].port));

    first.signal(Signal::TERM);
    first.logs("stopping, with 20").await;
    for (_, stream) in &mut streams {
        echoes(stream).await;
    }
    for (_, stream) in &mut streams {
        is_reset(stream).await;
    }
    assert!(first.exit().await.success());
}

#[tokio::test]
async fn with_leave_to_rebalance_only_the_excess_is_closed_and_a_drain_closes_all() {
    const FLAGS: &str = "--rebalance-streams --check-interval 1h";
    let cluster = Cluster::shared().await;
    let programs = Greeter::many(2).await;
    let first = cluster.forward(programs[0].port, FLAGS).await;
    let listener = cluster.listener("").await;
    let hashing = cluster.listener("--policy hash").await;
    let mut bound = hashing.open(10).await;
    let (reconnects, mut count) = tokio::sync::mpsc::unbounded_channel();
    for (_, mut stream) in listener.open(50).await {
        let port = listener.port;
        let reconnects = reconnects.clone();
        tokio::spawn(async move {
            while stream.read_u8().await.is_err() && reconnects.send(()).is_ok() {
                let Ok((_, next)) = greeted(port).await else { return };
                stream = next;
            }
        });
    }

    let _second = cluster.forward(programs[1].port, FLAGS).await;
    let is_level = |counts: Vec<u32>| counts[0] + counts[1] == 60 && spread(&counts) <= 2;
    eventually("a level pair", async || is_level(counts(&programs))).await;
    assert!((29..=32).contains(&count.len()), "{} streams were closed", count.len());
    first.logs("streams to level the load").await;
    for (_, stream) in &mut bound {
        echoes(stream).await;
    }

    cluster.zklb(&format!("drain {} --wait", first.address())).await.unwrap();
    programs[1].holds(50).await;
    count.close();
}

#[tokio::test]
async fn an_active_forwarder_whose_program_dies_hands_over_to_the_standby() {
    let cluster = Cluster::shared().await;
    let mut programs = Greeter::many(2).await;
    let active = cluster.forward(programs[0].port, &format!("--ha {QUICK_CHECKS}")).await;
    let flags = format!("--forward {} --ha", programs[1].port);
    let standby = cluster.server_on(free_port().unwrap(), &flags).await;
    standby.logs("standing by").await;
    let listener = cluster.listener("--connect-timeout 1m").await;
    assert!(listener.open(4).await.iter().all(|(port, _)| *port == programs[0].port));

    programs.remove(0);
    active.logs("resigning while the program is down").await;
    let (port, mut stream) = greeted(listener.port).await.unwrap();
    assert_eq!(port, programs[0].port);

    standby.signal(Signal::TERM);
    in_time("the leader to cut its streams", is_reset(&mut stream)).await;
}
