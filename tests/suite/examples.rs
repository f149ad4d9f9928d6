//! The programs in `examples/`, run as their headers say.

use std::process::Command;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;
use zklb_testkit::{Cluster, Process, Signal, WorkServer, eventually_eq, in_time, spread};

#[tokio::test]
async fn echo_echoes() {
    let cluster = Cluster::chrooted().await;
    let _server = Process::spawn(&mut cluster.command("echo", "serve"));
    let mut client = Process::spawn(&mut cluster.command("echo", "say hello there"));
    assert!(client.exit().await.success());
    assert_eq!(client.stdout(), "hello there\n");
}

#[tokio::test]
async fn tonic_channels_land_evenly_on_axum_servers_and_follow_a_join_and_a_stop() {
    let mut cluster = Cluster::chrooted().await;
    cluster.name = "api".into();
    let start = || Process::spawn(&mut cluster.command("axum-server", ""));
    let counts = async || Vec::from_iter(cluster.published().await.iter().map(|(_, count)| *count));
    let levels = async |servers| {
        let is_level = |counts: &[u32]| {
            counts.len() == servers && counts.iter().sum::<u32>() == 60 && spread(counts) <= 2
        };
        eventually_eq("uneven counts", None, async || {
            Some(counts().await).filter(|counts| !is_level(counts))
        })
        .await;
    };
    let mut servers = vec![start(), start(), start()];
    eventually_eq("the records", [0; 3], counts).await;
    // With nothing to level them afterwards, it is the landing that must be even.
    cluster.zklb("config set rebalance off").await.unwrap();
    let client = Process::spawn(&mut cluster.command("tonic-client", "60"));
    levels(3).await;

    cluster.zklb("config unset rebalance").await.unwrap();
    servers.push(start());
    levels(4).await;
    servers[0].signal(Signal::TERM);
    assert!(servers[0].exit().await.success());
    levels(3).await;
    assert_eq!(client.stderr(), "");
}

#[tokio::test]
async fn an_axum_server_that_is_stopping_answers_the_first_request_of_a_new_connection() {
    let mut cluster = Cluster::chrooted().await;
    cluster.name = "api".into();
    let server = Process::spawn(&mut cluster.command("axum-server", ""));
    cluster.has_children(&cluster.folder(), 1).await;
    let port = cluster.published().await[0].0;
    let mut connection = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    eventually_eq("its count", [(port, 1)], async || cluster.published().await).await;

    server.signal(Signal::TERM);
    // A stream is asked to leave within milliseconds of the signal.
    sleep(Duration::from_millis(300)).await;
    connection.write_all(b"GET / HTTP/1.1\r\nHost: api\r\n\r\n").await.unwrap();
    let mut response = String::new();
    in_time("the response", connection.read_to_string(&mut response)).await.unwrap();
    assert!(response.ends_with("hello\n"), "{response:?}");
}

#[tokio::test]
async fn no_bot_in_the_rooms_has_a_gap_or_a_repeat_through_deploys_and_faults() {
    let cluster = Cluster::chrooted().await;
    let data = tempfile::TempDir::new().unwrap();
    let mut run =
        Process::spawn(&mut cluster.command("rooms", &format!("--data {}", data.path().display())));
    assert!(run.exit().await.success());
    let report = run.stdout();
    for step in ["a server has joined", "every server has been replaced"] {
        let line = report.lines().find(|line| line.contains(step)).unwrap();
        assert!(!line.contains(": 0 moves") && line.contains(" 0 catch-ups, 0 failed"), "{report}");
    }
    for bot in 0..60 {
        let lines = std::fs::read_to_string(data.path().join(format!("bot-{bot}.jsonl"))).unwrap();
        let seen = Vec::from_iter(
            lines.lines().map(|it| serde_json::from_str::<serde_json::Value>(it).unwrap()),
        );
        assert!(seen.iter().zip(1..).all(|(entry, seq)| entry["seq"] == seq) && seen.len() > 20);
        assert!(seen.is_sorted_by_key(|entry| entry["token"].as_u64()));
        assert_ne!(seen[0]["token"], seen[seen.len() - 1]["token"]);
    }
}

#[tokio::test]
async fn a_payment_is_applied_once_though_its_server_is_killed_before_it_replies() {
    let cluster = Cluster::chrooted().await;
    let scratch = tempfile::TempDir::new().unwrap();
    let run = |words| Process::spawn(cluster.command("payment", words).current_dir(&scratch));
    let doomed = run("serve ledger slowly");
    let mut payer = run("pay 25");
    doomed.prints("applied").await;
    doomed.signal(Signal::KILL);

    let heir = run("serve ledger");
    assert!(payer.exit().await.success());
    assert_eq!(payer.stdout(), "paid 25, receipt 1\n");
    heir.prints("is a duplicate").await;
    run("pay 25").prints("paid 25, receipt 2").await;
    assert_eq!(std::fs::read_to_string(scratch.path().join("ledger")).unwrap().lines().count(), 2);
}

#[tokio::test]
async fn the_python_client_takes_the_lowest_seat_keeps_its_heartbeat_fails_over_and_moves() {
    let busy = WorkServer::unregistered("").await;
    let idle = WorkServer::unregistered("").await;
    let _other = zklb_client::Client::new(vec![busy.address()]).connect().await.unwrap();
    let mut python = Command::new("python3");
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/zklb_client.py"));
    python.args(["--heartbeat", "0.3", &busy.address().to_string(), &idle.address().to_string()]);
    let mut python = Process::spawn(&mut python);
    python.write("one\n");
    python.prints("one").await;
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert_eq!(python.stderr().matches("connected to").count(), 1);
    assert_eq!((busy.count().await, idle.count().await), (1, 1));

    idle.signal(Signal::KILL);
    python.logs("lost").await;
    python.write("two\n");
    python.prints("two").await;

    let revived = WorkServer::unregistered_on(idle.port, "").await;
    busy.signal(Signal::TERM);
    eventually_eq("the move", 1, async || revived.count().await).await;
    python.write("three\n");
    assert!(python.exit().await.success());
    assert_eq!(python.stdout(), "one\ntwo\nthree\n");
    assert_eq!(python.stderr().matches("lost").count(), 1);
}

#[tokio::test]
async fn copies_of_the_lock_example_lose_no_increment() {
    let cluster = Cluster::chrooted().await;
    let scratch = tempfile::TempDir::new().unwrap();
    let file = scratch.path().join("count");
    for mut copy in [(); 10].map(|()| Process::spawn(cluster.command("lock", "").arg(&file))) {
        assert!(copy.exit().await.success());
    }
    assert_eq!(std::fs::read_to_string(file).unwrap(), "10\n");
}

#[tokio::test]
async fn the_election_example_hands_over_and_a_paused_leader_knows_that_it_has_lost() {
    let cluster = Cluster::start(1).await;
    let one = Process::spawn(&mut cluster.command("election", "one"));
    one.prints("I lead").await;
    let two = Process::spawn(&mut cluster.command("election", "two"));
    two.prints(r#"the leader is "one""#).await;

    one.signal(Signal::STOP);
    two.prints("I lead").await;
    one.signal(Signal::CONT);
    one.prints("I no longer lead").await;
    two.signal(Signal::INT);
    eventually_eq("terms of one", 2, async || one.stdout().matches("I lead").count()).await;
}
