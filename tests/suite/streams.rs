//! `client-runner --listen`: where plain connections go, and what becomes of their bytes.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;
use zklb_localzk::free_port;
use zklb_testkit::http::{get, metric};
use zklb_testkit::{Cluster, Greeter, ListenerProcess, Signal, eventually, greeted, in_time};
use zklb_zk::CreateMode;

fn list(programs: &[Greeter]) -> String {
    programs.iter().map(|program| format!("127.0.0.1:{},", program.port)).collect()
}

pub fn counts(programs: &[Greeter]) -> Vec<u32> {
    programs.iter().map(Greeter::count).collect()
}

pub async fn echoes(stream: &mut TcpStream) {
    stream.write_u32(7).await.unwrap();
    assert_eq!(in_time("an echo", stream.read_u32()).await.unwrap(), 7);
}

pub async fn is_reset(stream: &mut TcpStream) {
    let error = in_time("a reset", stream.read_u8()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn a_gibibyte_each_way_arrives_unchanged_through_two_hops() {
    const TOTAL: usize = 1 << 30;
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let _forwarder = cluster.forward(program.port, "").await;
    let listener = cluster.listener("").await;
    let (_, mut stream) = greeted(listener.port).await.unwrap();
    let (mut reader, mut writer) = stream.split();

    // Its length is prime, so that no buffer which is lost or repeated lines up with it.
    let mut block = vec![0; 1_000_003];
    fastrand::Rng::with_seed(1).fill(&mut block);
    let blocks = || (0..TOTAL).step_by(block.len()).map(|at| &block[..block.len().min(TOTAL - at)]);
    let send = async {
        for block in blocks() {
            writer.write_all(block).await.unwrap();
        }
        writer.shutdown().await.unwrap();
    };
    let receive = async {
        let mut buffer = vec![0; block.len()];
        for block in blocks() {
            in_time("a block", reader.read_exact(&mut buffer[..block.len()])).await.unwrap();
            assert!(buffer[..block.len()] == *block);
        }
        assert_eq!(reader.read(&mut buffer).await.unwrap(), 0);
    };
    tokio::join!(send, receive);
}

#[tokio::test]
async fn readers_that_stop_hold_up_their_own_writers_and_nobody_else() {
    let program = [Greeter::start().await];
    let listener = ListenerProcess::fixed(&list(&program), "--threads 1").await;
    // More than there are pipes, so that the last ones and the live stream have to copy.
    let mut stalled = listener.open(40).await;
    let floods = stalled.iter_mut().map(async |(_, stream)| {
        let block = vec![1; 1 << 16];
        let mut taken = 0;
        while let Ok(written) = timeout(Duration::from_millis(500), stream.write(&block)).await {
            taken += written.unwrap();
            // The kernel's buffers along the way come to less.
            assert!(taken < 256 << 20, "the relay takes bytes without end");
        }
    });
    futures_util::future::join_all(floods).await;

    let (_, mut live) = greeted(listener.port).await.unwrap();
    let (mut reader, mut writer) = live.split();
    let sent = vec![2; 8 << 20];
    let mut received = vec![0; 8 << 20];
    for stalled in [Some(stalled), None] {
        let exchange =
            async { tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut received)) };
        in_time("the live stream", exchange).await.unwrap();
        assert!(sent == received, "bytes of another stream came");
        drop(stalled);
        program[0].holds(1).await;
    }
}

#[tokio::test]
async fn a_fixed_list_is_filled_exactly_and_a_dead_entry_costs_no_connection() {
    let mut programs = Greeter::many(3).await;
    let late = free_port().unwrap();
    let listener =
        ListenerProcess::fixed(&format!("{}localhost:{late}", list(&programs)), "--breaker closed")
            .await;
    let mut streams = listener.open(30).await;
    assert_eq!(counts(&programs), [10; 3]);

    programs.push(Greeter::on("127.0.0.1", late).await);
    eventually("the late one", async || greeted(listener.port).await.unwrap().0 == late).await;
    programs[3].holds(0).await;
    streams.extend(listener.open(50).await);
    assert!(zklb_testkit::spread(&counts(&programs)) <= 2, "{:?}", counts(&programs));
}

/// An IP address is dialled by the relay's own thread, which a name never is.
#[tokio::test]
async fn a_refused_dial_of_an_ip_address_costs_no_connection() {
    let programs = Greeter::many(2).await;
    let dead = free_port().unwrap();
    let listener =
        ListenerProcess::fixed(&format!("{}127.0.0.1:{dead}", list(&programs)), "").await;
    let mut streams = listener.open(20).await;
    assert_eq!(counts(&programs), [10; 2]);
    for (_, stream) in &mut streams {
        echoes(stream).await;
    }
}

#[tokio::test]
async fn every_policy_works_with_every_kind_of_server_in_one_service() {
    let cluster = Cluster::shared().await;
    let programs = Greeter::many(3).await;
    let _framed = cluster.server("").await;
    let _forwarder = cluster.forward(programs[0].port, "").await;
    cluster
        .put_record(
            "curator",
            serde_json::json!({"address": "127.0.0.1", "port": programs[1].port}),
        )
        .await;
    let path = format!("{}/bare", cluster.folder());
    let bare = format!("localhost:{}\n", programs[2].port);
    cluster.observer().await.create(&path, bare.as_bytes(), CreateMode::Ephemeral).await.unwrap();

    let all = BTreeSet::from_iter(programs.iter().map(|program| program.port));
    for policy in ["least-connections", "round-robin", "random", "response-time"] {
        let listener = cluster.listener(&format!("--policy {policy}")).await;
        let mut streams = Vec::new();
        let mut used = BTreeSet::new();
        eventually(policy, async || {
            streams.extend(listener.open(3).await);
            used.extend(streams.iter().map(|(port, _)| *port));
            used == all
        })
        .await;
        for (_, stream) in &mut streams {
            echoes(stream).await;
        }
    }
}

// Elsewhere 127.0.0.1 is the only address of loopback.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn hash_gives_a_source_address_one_server_through_every_listener() {
    let programs = Greeter::many(3).await;
    let start = async || ListenerProcess::fixed(&list(&programs), "--policy hash").await;
    let listeners = [start().await, start().await];
    let mut used = BTreeSet::new();
    for source in 1..=60 {
        let mut servers = BTreeSet::new();
        for listener in listeners.iter().chain(&listeners) {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 1, source], 0).into()).unwrap();
            let mut stream = socket.connect(([127, 0, 0, 1], listener.port).into()).await.unwrap();
            servers.insert(stream.read_u16().await.unwrap());
        }
        assert_eq!(servers.len(), 1);
        used.extend(servers);
    }
    assert_eq!(used.len(), 3);
}

#[tokio::test]
async fn with_no_server_a_connection_waits_and_is_then_closed_with_the_cause_in_the_log() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let admin = free_port().unwrap();
    let hasty = cluster.listener(&format!("--connect-timeout 1s --admin {admin}")).await;
    assert_eq!(greeted(hasty.port).await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
    hasty.logs("closed the connection from 127.0.0.1:").await;
    assert!(hasty.stderr().contains(&format!(": no servers of {:?} are up", cluster.name)));
    assert_eq!(metric(admin, "zklb_client_streams_total", &[r#"outcome="unplaced""#]).await, 1.0);

    let patient = cluster.listener("--connect-timeout 1m").await;
    let mut waiting = TcpStream::connect(("127.0.0.1", patient.port)).await.unwrap();
    waiting.write_u8(9).await.unwrap();
    patient.logs("still trying").await;
    let _forwarder = cluster.forward(program.port, "").await;
    assert_eq!(
        (waiting.read_u16().await.unwrap(), waiting.read_u8().await.unwrap()),
        (program.port, 9)
    );
}

#[tokio::test]
async fn a_listener_skips_a_record_of_its_own_address() {
    let cluster = Cluster::shared().await;
    let listener = cluster.listener("--connect-timeout 1s").await;
    cluster
        .put_record("loop", serde_json::json!({"address": "127.0.0.1", "port": listener.port}))
        .await;
    listener.logs("is this process's own address").await;
    assert_eq!(greeted(listener.port).await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn at_its_limit_on_open_files_a_listener_takes_the_next_when_one_leaves() {
    let program = [Greeter::start().await];
    let mut limited = std::process::Command::new("prlimit");
    limited.arg("--nofile=100").arg(zklb_testkit::binary("client-runner").get_program());
    limited.args(["--threads", "2", "--servers", &list(&program)]);
    let listener = ListenerProcess::start(limited).await;
    let mut streams = listener.open(15).await;

    let waiting = tokio::spawn(greeted(listener.port));
    listener.logs("the limit on open files allows no more streams").await;
    assert_eq!(program[0].count(), 15);
    streams.pop();
    waiting.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_listener_that_stops_waits_for_its_streams_until_the_drain_timeout() {
    let program = [Greeter::start().await];
    for (flags, is_cut) in [("--drain-timeout 1h", false), ("--drain-timeout 100ms", true)] {
        let admin = free_port().unwrap();
        let mut listener =
            ListenerProcess::fixed(&list(&program), &format!("{flags} --admin {admin}")).await;
        let (_, mut stream) = greeted(listener.port).await.unwrap();
        listener.signal(Signal::TERM);
        listener.logs("stopping, with 1 stream to wait for").await;
        assert_eq!(greeted(listener.port).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        if !is_cut {
            assert_eq!(get(admin, "/readyz").await, (503, "stopping\n".into()));
        }
        if is_cut {
            is_reset(&mut stream).await
        } else {
            echoes(&mut stream).await
        }
        drop(stream);
        assert!(listener.exit().await.success());
    }
}

#[tokio::test]
async fn a_listener_whose_future_is_dropped_leaves_zookeeper_though_its_monitor_is_kept() {
    let cluster = Cluster::shared().await;
    let settings = zklb_client::Client::builder(cluster.service());
    let members = format!("/zklb/{}/listeners", cluster.name);
    let listener =
        zklb_sidecar::Listener::builder().bind(settings, ([127, 0, 0, 1], 0).into()).await.unwrap();
    let _monitor = listener.monitor();
    let serving = tokio::spawn(listener.serve(std::future::pending()));
    cluster.has_children(&members, 1).await;
    serving.abort();
    cluster.has_children(&members, 0).await;
}
