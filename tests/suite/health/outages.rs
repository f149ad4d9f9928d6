//! A program that goes down and comes back: who is told, and what becomes of its clients.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use tower::ServiceExt;
use zklb_localzk::free_port;
use zklb_testkit::stock::{Clients, answer_grpc_call};
use zklb_testkit::{
    Cluster, Greeter, ListenerProcess, Process, Program, Signal, Upgradable, eventually,
    eventually_eq, greeted, in_time, observer_table,
};

use super::{QUICKLY, sidecar};
use crate::programs::ping;
use crate::streams::is_reset;

async fn pool(port: u16, size: usize) -> Vec<TcpStream> {
    join_all((0..size).map(|_| ping(port))).await.into_iter().map(Result::unwrap).collect()
}

#[tokio::test]
async fn a_crashed_program_is_shown_as_down_with_its_cause_and_its_time_which_a_reload_keeps() {
    let cluster = Cluster::shared().await;
    let redis = Program::redis().await;
    let table = observer_table(&cluster.name, redis.port) + "check-interval = '50ms'\n";
    let mut agent = Upgradable::agent(&cluster, &table).await;
    cluster.reaches(redis.port, "up").await;
    redis.signal(Signal::KILL);
    let outage = cluster.reaches(redis.port, "down").await["down"].take();

    let shown = cluster.zklb("status").await.unwrap();
    assert!(shown.contains("1 server, 1 DOWN") && shown.contains("DOWN, observed"), "{shown}");
    let line =
        shown.lines().find(|it| it.starts_with(&format!("  down: {} since 20", redis.address())));
    assert!(line.is_some_and(|it| it.ends_with("Z: it refuses connections")), "{shown}");
    agent.logs(&format!("observer{{service={}}}: {} is down", cluster.name, redis.address())).await;

    agent.reload(&(table + "weight = 2")).await.unwrap();
    agent.upgrade().await;
    let status: Value = cluster.zklb("status --json").await.unwrap().parse().unwrap();
    let server = &status["servers"][0];
    assert_eq!(
        (&server["state"], &server["weight"], &server["down"]),
        (&"down".into(), &2.into(), &outage)
    );
}

/// A tonic server with the stock health service.
async fn grpc_program() -> (u16, HealthReporter, AbortOnDropHandle<()>) {
    let port = free_port().unwrap();
    let incoming = TcpIncoming::from(TcpListener::bind(("127.0.0.1", port)).await.unwrap());
    let (reporter, health) = tonic_health::server::health_reporter();
    let service = tower::service_fn(move |request: axum::http::Request<tonic::body::Body>| {
        let health = health.clone();
        async move {
            match request.uri().path().starts_with("/grpc.health.") {
                true => health.oneshot(request).await,
                false => answer_grpc_call(port, request).await,
            }
        }
    });
    let serve = async move {
        tonic::transport::Server::builder().serve_with_incoming(service, incoming).await.unwrap()
    };
    (port, reporter, AbortOnDropHandle::new(tokio::spawn(serve)))
}

#[tokio::test]
async fn the_channels_of_a_grpc_server_that_says_not_serving_leave_and_no_call_fails() {
    for (kind, listener_flags) in [("--forward", ""), ("--observe", "--protocol grpc")] {
        let cluster = Cluster::shared().await;
        let programs = [grpc_program().await, grpc_program().await];
        let ports = programs.each_ref().map(|(port, ..)| *port);
        let flags = "--protocol grpc --check-interval 100ms --check-timeout 20s";
        let sidecars = join_all(ports.map(|port| sidecar(&cluster, kind, port, flags))).await;
        let listener = cluster.listener(listener_flags).await;
        let mut clients = Clients::grpcio(listener.port, 8);
        clients.level(&ports).await;

        programs[0].1.set_service_status("", ServingStatus::NotServing).await;
        sidecars[0].logs("its gRPC health service says NOT_SERVING").await;
        eventually_eq("the channels", [0, 8], async || clients.counts(&ports)).await;
        programs[0].1.set_service_status("", ServingStatus::Serving).await;
        clients.level(&ports).await;
        clients.finish_unharmed().await;
    }
}

#[tokio::test]
async fn the_streams_to_the_only_redis_stay_while_it_is_too_busy_for_its_check() {
    let cluster = Cluster::shared().await;
    let redis = Program::redis().await;
    let forwarder = cluster.forward(redis.port, &format!(r"{QUICKLY} --check-send PING\r\n")).await;
    cluster.reaches(forwarder.port, "up").await;
    let listener = cluster.listener("").await;
    let mut pool = pool(listener.port, 20).await;
    redis.signal(Signal::STOP);
    cluster.reaches(forwarder.port, "down").await;
    // A listener looks for dead servers every second.
    sleep(Duration::from_secs(3)).await;
    redis.signal(Signal::CONT);
    for stream in &mut pool {
        stream.write_all(b"PING\r\n").await.unwrap();
        assert_eq!(in_time("a pong", stream.read_u8()).await.unwrap(), b'+');
    }
}

#[tokio::test]
async fn on_down_close_takes_pools_off_a_redis_that_has_become_a_replica() {
    for kind in ["--forward", "--observe"] {
        let cluster = Cluster::shared().await;
        let redis = Program::redis().await;
        let flags = r"--check-send ROLE\r\nQUIT\r\n --check-expect master --check-interval 50ms --check-timeout 20s";
        let _sidecar =
            sidecar(&cluster, kind, redis.port, &format!("{flags} --on-down close")).await;
        let listener = cluster.listener("").await;
        let mut pool = pool(listener.port, 5).await;
        let nobody = free_port().unwrap();
        Process::run(&format!("redis-cli -p {} replicaof 127.0.0.1 {nobody}", redis.port)).await;
        join_all(pool.iter_mut().map(is_reset)).await;
    }
}

#[tokio::test]
async fn a_slow_start_begins_each_time_that_the_program_comes_up() {
    let cluster = Cluster::shared().await;
    let port = free_port().unwrap();
    let _observer = cluster.observe(port, &format!("{QUICKLY} --slow-start 4s")).await;
    let ramp = async || cluster.reaches(port, "up").await["ramp"].as_u64().unwrap_or(100);
    // The program starts when a ramp that began with its observer would be over.
    sleep(Duration::from_secs(4)).await;
    for _ in 0..2 {
        cluster.reaches(port, "down").await;
        let _program = Greeter::on("127.0.0.1", port).await;
        assert!(ramp().await < 100);
        eventually_eq("the ramp", 100, ramp).await;
    }
}

#[tokio::test]
async fn restarts_under_a_kept_drain_are_not_taken_for_flapping() {
    let cluster = Cluster::shared().await;
    let mut program = Greeter::start().await;
    let port = program.port;
    let observer = cluster.observe(port, QUICKLY).await;
    cluster.zklb(&format!("drain 127.0.0.1:{port} --keep --force")).await.unwrap();
    for _ in 0..3 {
        drop(program);
        assert_eq!(cluster.reaches(port, "down").await["down"]["draining"], true);
        program = Greeter::on("127.0.0.1", port).await;
        cluster.reaches(port, "draining").await;
    }
    assert!(!observer.stderr().contains("keeps failing"), "{}", observer.stderr());
}

#[tokio::test]
async fn clients_that_have_waited_out_an_outage_are_spread_over_all_programs_that_come_back() {
    for is_observed in [true, false] {
        let cluster = Cluster::shared().await;
        let ports = [(); 4].map(|()| free_port().unwrap());
        let patient = "--connect-timeout 1m";
        let (_observers, listener) = if is_observed {
            (
                join_all(ports.map(|port| cluster.observe(port, ""))).await,
                cluster.listener(patient).await,
            )
        } else {
            let servers = ports.map(|port| format!("127.0.0.1:{port}")).join(",");
            (Vec::new(), ListenerProcess::fixed(&servers, patient).await)
        };
        let front = listener.port;
        let clients = tokio::spawn(join_all((0..200).map(move |_| greeted(front))));
        listener.logs("still trying").await;
        sleep(Duration::from_secs(1)).await;

        let mut programs = Vec::new();
        for port in ports {
            programs.push(Greeter::on("127.0.0.1", port).await);
            sleep(Duration::from_millis(100)).await;
        }
        let clients = clients.await.unwrap();
        let counts = || Vec::from_iter(programs.iter().map(Greeter::count));
        eventually("the count of the clients", async || counts().iter().sum::<u32>() == 200).await;
        assert!(
            clients.iter().all(Result::is_ok) && counts().iter().all(|it| *it <= 75),
            "{:?}",
            counts()
        );
    }
}
