//! Balancing by work, with stock clients and through the sidecars.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};
use zklb_localzk::free_port;
use zklb_testkit::databases::Postgres;
use zklb_testkit::stock::{Callers, Worker};
use zklb_testkit::traces::{Balancer, Trace, play};
use zklb_testkit::{Cluster, Greeter, Upgradable, eventually, eventually_eq, greeted, http};

/// What the record on `port` says of work.
async fn figure(cluster: &Cluster, port: u16) -> Value {
    cluster.reaches(port, "up").await["work"].take()
}

#[tokio::test]
async fn listeners_relieve_a_slow_grpc_server_once_a_live_setting_asks_and_no_call_fails() {
    let cluster = Cluster::shared().await;
    let quick = Worker::taking(20).start(free_port().unwrap()).await;
    let slow = Worker::taking(600).start(free_port().unwrap()).await;
    let ports = [quick.port, slow.port];
    let _observers = [
        cluster.observe(quick.port, "--protocol grpc").await,
        cluster.observe(slow.port, "--protocol grpc").await,
    ];
    let port = free_port().unwrap();
    let listener =
        Upgradable::start(&cluster, "client-runner", &format!("--listen {port} --protocol grpc"))
            .await;
    let mut callers = Callers::start("grpcio", port, &[2; 12]);
    callers.arrive(&ports).await;
    assert!(callers.rates(&ports)[1] > 6);

    let heaviest = format!("connections --heaviest 3 --control {}", listener.control().display());
    eventually("the slow server's connections to be the heaviest", async || {
        let table = cluster.zklb(&heaviest).await.unwrap();
        table.lines().filter(|it| it.contains(&slow.address()) && it.ends_with(" busy")).count()
            == 3
    })
    .await;
    assert!(!cluster.zklb("status").await.unwrap().contains("WORK"));

    cluster.zklb("config set balance work").await.unwrap();
    eventually("the slow server to be relieved", async || callers.rates(&ports)[1] <= 6).await;
    assert!(cluster.zklb("status").await.unwrap().contains("WORK"));
    assert_eq!(figure(&cluster, quick.port).await["unit"], "busy");
    assert_eq!(callers.finish().await, 0);
}

#[tokio::test]
async fn a_forwarder_shows_its_work_but_has_no_figure_while_its_program_fails_fast() {
    let cluster = Cluster::shared().await;
    let sound = Worker::taking(50).start(free_port().unwrap()).await;
    let broken = Worker::taking(0).start(free_port().unwrap()).await;
    let admin = free_port().unwrap();
    let flags = "--protocol grpc --balance work";
    let first = cluster.forward(sound.port, &format!("{flags} --admin {admin}")).await;
    let second = cluster.forward(broken.port, flags).await;
    let listener = cluster.listener("").await;
    let _callers = Callers::start("grpcio", listener.port, &[10; 6]);

    // Each of its clients makes ten calls a second, of 50 ms or more.
    let rate = async |port| figure(&cluster, port).await["rate"].as_u64();
    eventually("the figure", async || rate(first.port).await > Some(400_000)).await;
    let unknown = json!({"unit": "busy", "rate": null, "surplus": 0});
    eventually_eq("the figure of a failing server", unknown, async || {
        figure(&cluster, second.port).await
    })
    .await;
    assert!(http::metric(admin, "zklb_server_work", &[r#"unit="busy""#]).await > 0.2);
    assert!(cluster.zklb("status").await.unwrap().contains("unknown"));
}

#[tokio::test]
async fn postgres_sessions_are_measured_and_move_by_their_work_only_once_that_is_allowed() {
    let cluster = Cluster::shared().await;
    let primary = Postgres::primary().await;
    let replica = primary.replica().await;
    let ports = [primary.port, replica.port];
    let flags = "--protocol postgres --no-rebalance";
    let listener = cluster.listener("--protocol postgres --role any").await;
    let _first = cluster.observe(primary.port, flags).await;
    let mut busy = Callers::start("asyncpg", listener.port, &[15; 4]);
    busy.arrive(&ports).await;
    let _second = cluster.observe(replica.port, flags).await;

    cluster.zklb("config set balance work").await.unwrap();
    eventually("the work to show", async || {
        figure(&cluster, primary.port).await["rate"].as_u64() > Some(300_000)
    })
    .await;
    assert_eq!(busy.rates(&ports), [60, 0]);
    cluster.zklb("config set rebalance on").await.unwrap();
    eventually("some to move", async || busy.rates(&ports)[1] > 0).await;
    assert_eq!(busy.finish().await, 0);
}

#[tokio::test]
async fn a_plain_forwarder_that_moves_nothing_turns_new_connections_away_from_a_program_with_more_work()
 {
    let cluster = Cluster::shared().await;
    let programs = Greeter::many(2).await;
    let flags = format!(
        "--balance work --work-metric-url :{}/metrics --work-metric",
        serve_metrics().await
    );
    let heavy = cluster.forward(programs[0].port, &format!("{flags} queue")).await;
    let _light = cluster.forward(programs[1].port, &format!("{flags} cpu_seconds_total")).await;
    let listener = cluster.listener("").await;
    let mut streams = Vec::new();
    for _ in 0..40 {
        streams.push(greeted(listener.port).await.unwrap());
    }
    eventually("its surplus", async || {
        figure(&cluster, heavy.port).await["surplus"].as_i64() >= Some(5)
    })
    .await;
    // This has the listener read the records again, which its own pick need not wait for.
    streams.push(greeted(listener.port).await.unwrap());
    sleep(Duration::from_secs(1)).await;
    for _ in 0..4 {
        streams.push(greeted(listener.port).await.unwrap());
    }
    assert!(streams[41..].iter().all(|(port, _)| *port == programs[1].port));
}

/// Serves a page of metrics whose counter `cpu_seconds_total` grows by 3 a second, and returns its port.
async fn serve_metrics() -> u16 {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = socket.local_addr().unwrap().port();
    let began = Instant::now();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = socket.accept().await {
            let _ = stream.read(&mut [0; 1024]).await;
            let page = format!(
                "queue{{a=\"1\"}} 4\nqueue{{a=\"2\"}} 3\ncpu_seconds_total {}\n",
                3.0 * began.elapsed().as_secs_f64()
            );
            let _ = stream.write_all(format!("HTTP/1.0 200 OK\r\n\r\n{page}").as_bytes()).await;
        }
    });
    port
}

#[tokio::test]
async fn an_observer_takes_a_gauge_or_a_counter_from_its_programs_metrics_and_warns_of_a_missing_one()
 {
    let cluster = Cluster::shared().await;
    let programs = Greeter::many(3).await;
    let flags = format!(
        "--balance work --work-metric-url :{}/metrics --work-metric",
        serve_metrics().await
    );
    let mut observers = Vec::new();
    for (program, name) in programs.iter().zip(["queue", "cpu_seconds_total", "absent"]) {
        observers.push(cluster.observe(program.port, &format!("{flags} {name}")).await);
    }
    let rate = async |index: usize| figure(&cluster, programs[index].port).await["rate"].as_u64();
    eventually_eq("the gauge", Some(7_000_000), async || rate(0).await).await;
    eventually("the counter", async || {
        rate(1).await.is_some_and(|it| it.abs_diff(3_000_000) < 300_000)
    })
    .await;
    observers[2].logs("cannot read absent from the metrics").await;
    eventually_eq("the unit", "reported", async || {
        figure(&cluster, programs[2].port).await["unit"].take()
    })
    .await;
    assert_eq!(rate(2).await, None);
}

#[test]
fn traces_of_work_are_levelled_with_few_moves_and_are_never_worse_than_by_count() {
    let play = |trace, balancer| play(trace, balancer, 8, Duration::from_mins(10), 1);
    for trace in Trace::ALL {
        let outcome = play(trace, Balancer::Work);
        assert!(
            outcome.imbalance < play(trace, Balancer::Connections).imbalance,
            "{trace:?}: {outcome:?}"
        );
        match trace {
            Trace::Steady => {
                assert!(outcome.imbalance <= 1.05 && outcome.moves_an_hour == 0.0, "{outcome:?}")
            }
            // That is a tenth of the moves of a maximum age of 60 s.
            Trace::Drifting | Trace::HeavyTailed | Trace::Waves => {
                assert!(
                    outcome.imbalance <= 1.10 && outcome.moves_an_hour <= 6.0,
                    "{trace:?}: {outcome:?}"
                )
            }
            // These spend the whole budget of moves.
            Trace::TwoKinds | Trace::Bursts | Trace::Giant => {
                assert!(outcome.moves_an_hour <= 10.0, "{trace:?}: {outcome:?}")
            }
        }
    }
}
