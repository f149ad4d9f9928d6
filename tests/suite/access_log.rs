//! `--access-log`: the cause and the bytes of each ending, and a destination that fails.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use zklb_client::Client;
use zklb_localzk::free_port;
use zklb_testkit::http::metric;
use zklb_testkit::{
    Cluster, Greeter, ListenerProcess, Pki, Process, Signal, eventually, eventually_eq, greeted,
    hello, in_time, shake_hands,
};
use zklb_wire::{Ask, Frame};

use crate::streams::is_reset;

const LOG: &str = "--access-log -";

async fn connect(port: u16) -> (TcpStream, SocketAddr) {
    let stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let address = stream.local_addr().unwrap();
    (stream, address)
}

/// A stream to a [`Greeter`], which has sent its 2 bytes.
async fn open(port: u16) -> (TcpStream, SocketAddr) {
    let (_, stream) = greeted(port).await.unwrap();
    let address = stream.local_addr().unwrap();
    (stream, address)
}

async fn pass(from: &mut TcpStream, to: &mut TcpStream, size: usize) {
    let sent = vec![7; size];
    let mut received = vec![0; size];
    let both = async { tokio::try_join!(from.write_all(&sent), to.read_exact(&mut received)) };
    in_time("bytes to pass", both).await.unwrap();
}

/// The program's end of the next connection that is not a health check.
async fn accept(program: &TcpListener) -> TcpStream {
    loop {
        let (mut stream, _) = in_time("a connection", program.accept()).await.unwrap();
        if stream.read_u8().await.is_ok() {
            return stream;
        }
    }
}

#[tokio::test]
async fn both_hops_name_the_peer_that_ended_a_stream_and_its_exact_bytes_be_they_copied_spliced_or_encrypted()
 {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let secure = (pki.mutual("client"), pki.mutual("server"));
    for (index, (near, far)) in [Default::default(), secure].into_iter().enumerate() {
        let program = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = program.local_addr().unwrap();
        let admins = [(); 2].map(|()| free_port().unwrap());
        let service = format!(r#"{}-{index}"<é>\"#, cluster.name);
        let flags = |admin| format!("{LOG} --service {service} --admin {admin}");
        let forwarder = cluster
            .forward(address.port(), &format!("{} {far} --check-interval 1h", flags(admins[0])))
            .await;
        let listener = cluster.listener(&format!("{} {near}", flags(admins[1]))).await;

        let mut totals = [0; 2];
        for (up, down) in [(11, 7), (3_000_001, 5_000_003)] {
            for end in ["client_closed", "server_closed", "client_reset", "server_reset"] {
                let (mut client, from) = connect(listener.port).await;
                client.write_u8(0).await.unwrap();
                let mut server = accept(&program).await;
                pass(&mut client, &mut server, up - 1).await;
                pass(&mut server, &mut client, down).await;
                let (first, mut second) =
                    if end.starts_with("client") { (client, server) } else { (server, client) };
                if end.ends_with("reset") {
                    first.set_zero_linger().unwrap();
                }
                drop(first);
                in_time("the end", second.read_u8()).await.unwrap_err();
                drop(second);

                for (hop, next) in [
                    (&listener.process, forwarder.address().to_string()),
                    (&forwarder.process, address.to_string()),
                ] {
                    assert_eq!(hop.ending(from).await, format!("{end} {up} {down}"));
                    let line = hop.access_line(from).await;
                    assert_eq!([&line["service"], &line["server"]], [&service, &next]);
                }
                totals = [totals[0] + up, totals[1] + down];
            }
        }
        for (admin, name) in
            admins.into_iter().zip(["zklb_server_bytes_total", "zklb_client_bytes_total"])
        {
            for (label, total) in
                [r#"direction="in""#, r#"direction="out""#].into_iter().zip(totals)
            {
                assert_eq!(metric(admin, name, &[label]).await, total as f64);
            }
        }
    }
}

#[tokio::test]
async fn a_client_that_resets_after_its_server_has_closed_is_not_blamed() {
    let program = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let listener = ListenerProcess::fixed(&program.local_addr().unwrap().to_string(), LOG).await;
    let (mut client, from) = connect(listener.port).await;
    client.write_u8(0).await.unwrap();
    accept(&program).await.write_all(b"bye").await.unwrap();
    in_time("the end", client.read_to_end(&mut Vec::new())).await.unwrap();
    client.set_zero_linger().unwrap();
    drop(client);
    assert_eq!(listener.ending(from).await, "server_closed 1 3");
}

#[tokio::test]
async fn a_stream_that_is_refused_finds_no_server_is_shed_or_outlasts_a_drain_says_so() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let flags = format!("{LOG} --max-connections 1 --rebalance-streams");
    let forwarder = cluster.forward(program.port, &flags).await;
    let mut listener =
        cluster.listener(&format!("{LOG} --connect-timeout 2s --drain-timeout 100ms")).await;
    let (mut held, holder) = open(listener.port).await;

    let (_waiting, unlucky) = connect(listener.port).await;
    let line = listener.access_line(unlucky).await;
    assert_eq!([&line["end"], &line["server"]], [&json!("no_server"), &Value::Null]);
    assert!(line["duration_ms"].as_u64().unwrap() >= 2000, "{line}");
    forwarder
        .prints(&format!(
            r#"{unlucky}","server":null,"bytes_in":0,"bytes_out":0,"end":"refused_full""#
        ))
        .await;

    let spare = cluster.forward(program.port, "").await;
    cluster.zklb(&format!("drain {} --force", forwarder.address())).await.unwrap();
    is_reset(&mut held).await;
    assert_eq!(forwarder.ending(holder).await, "shed 0 2");

    let (_stayer, from) = open(listener.port).await;
    spare.holds(1).await;
    listener.signal(Signal::TERM);
    assert!(listener.exit().await.success());
    assert_eq!(listener.ending(from).await, "drain_timeout 0 2");

    for (flags, end) in [("--drain-timeout 100ms", "drain_timeout"), ("--ha", "term_ended")] {
        let flags = format!("{LOG} --plain --service {}-{end} {flags}", cluster.name);
        let forwarder = cluster.forward(program.port, &flags).await;
        let mut opened = None;
        eventually("the port to open", async || {
            opened = greeted(forwarder.port).await.ok();
            opened.is_some()
        })
        .await;
        forwarder.signal(Signal::TERM);
        let from = opened.as_ref().unwrap().1.local_addr().unwrap();
        assert_eq!(forwarder.ending(from).await, format!("{end} 0 2"));
    }
}

#[tokio::test]
async fn a_client_that_leaves_when_it_is_asked_in_its_protocol_has_moved() {
    const SETTINGS: &[u8] = &[0, 0, 0, 4, 0, 0, 0, 0, 0];
    let cluster = Cluster::shared().await;
    let program = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let flags =
        format!("{LOG} --protocol http2 --check-tcp --check-interval 1h --drain-timeout 4s");
    let forwarder = cluster.forward(program.local_addr().unwrap().port(), &flags).await;
    let listener = cluster.listener("").await;
    let (mut client, from) = connect(listener.port).await;
    let preface = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", SETTINGS].concat();
    client.write_all(&preface).await.unwrap();
    let mut server = accept(&program).await;
    server.write_all(SETTINGS).await.unwrap();
    client.read_exact(&mut [0; 9]).await.unwrap();

    forwarder.signal(Signal::TERM);
    let mut goaway = [0; 17];
    in_time("a GOAWAY", client.read_exact(&mut goaway)).await.unwrap();
    drop(client);
    server.read_to_end(&mut Vec::new()).await.unwrap();
    drop(server);
    assert_eq!(forwarder.ending(from).await, format!("moved {} 26", preface.len()));
}

#[tokio::test]
async fn a_sessions_line_has_its_id_its_payloads_and_its_cause() {
    let cluster = Cluster::shared().await;
    let mut server = cluster.server(&format!("{LOG} --drain-timeout 400ms")).await;
    let session = Client::new(vec![server.address()]).connect().await.unwrap();
    session.call("eleven byte").await.unwrap();
    let id = session.id();
    drop(session);
    let address = server.address();
    let end = r#""bytes_in":11,"bytes_out":11,"end":"client_closed""#;
    server.prints(&format!(r#""server":"{address}",{end},"session":"{id}"}}"#)).await;

    let welcomed = async |heartbeat| {
        let (link, _) =
            shake_hands(server.port, hello(Ask::ANY_LOAD, Duration::from_millis(heartbeat))).await;
        let from = link.stream().local_addr().unwrap();
        (link, from)
    };
    let (_silent, from) = welcomed(100).await;
    assert_eq!(server.ending(from).await, "client_timeout 0 0");
    let (link, from) = welcomed(60_000).await;
    link.stream().set_zero_linger().unwrap();
    drop(link);
    assert_eq!(server.ending(from).await, "client_reset 0 0");
    for (frame, end) in [(Frame::Leave, "moved"), (Frame::Push("x".into()), "client_error")] {
        let (mut link, from) = welcomed(60_000).await;
        link.send(frame).await.unwrap();
        assert_eq!(server.ending(from).await, format!("{end} 0 0"));
    }
    let (mut stranger, from) = connect(server.port).await;
    stranger.write_all(b"GET /\"\x1b[2J HTTP/1.0\r\n\r\n").await.unwrap();
    assert_eq!(server.ending(from).await, "refused_bad_hello 0 0");

    let (_stayer, from) = welcomed(60_000).await;
    server.signal(Signal::TERM);
    assert!(server.exit().await.success());
    assert_eq!(server.ending(from).await, "server_stopped 0 0");
}

#[tokio::test]
async fn the_file_is_reopened_at_sighup_and_a_full_or_stalled_one_holds_no_connection_up() {
    let program = Greeter::start().await;
    let folder = TempDir::new().unwrap();
    let admin = free_port().unwrap();
    let [path, rotated] = ["log", "log.1"].map(|name| folder.path().join(name));
    let flags = format!("--access-log {} --admin {admin}", path.display());
    let mut listener = ListenerProcess::fixed(&format!("127.0.0.1:{}", program.port), &flags).await;
    let has_lines = async |count| {
        let lines = async || fs::read_to_string(&path).ok().map(|log| log.lines().count());
        eventually_eq("the lines of the log", Some(count), lines).await;
    };
    drop(listener.open(3).await);
    has_lines(3).await;
    fs::rename(&path, &rotated).unwrap();
    listener.signal(Signal::HUP);
    has_lines(0).await;
    drop(listener.open(2).await);
    has_lines(2).await;
    assert_eq!(fs::read_to_string(&rotated).unwrap().lines().count(), 3);

    let switch_to = async |target: &std::path::Path| {
        fs::remove_file(&path).unwrap();
        std::os::unix::fs::symlink(target, &path).unwrap();
        listener.signal(Signal::HUP);
        eventually("the new file to be open", async || {
            let open = fs::read_dir(format!("/proc/{}/fd", listener.pid())).unwrap();
            open.flatten().any(|it| fs::read_link(it.path()).is_ok_and(|it| it == target))
        })
        .await;
    };
    switch_to("/dev/full".as_ref()).await;
    drop(listener.open(5).await);
    let dropped = async || metric(admin, "zklb_access_log_dropped_total", &[]).await;
    eventually_eq("the dropped lines", 5.0, dropped).await;
    listener.logs("No space left on device").await;

    let pipe = folder.path().join("pipe");
    Process::run(&format!("mkfifo {}", pipe.display())).await;
    let _never_read = fs::File::options().read(true).write(true).open(&pipe).unwrap();
    switch_to(&pipe).await;
    // Their lines are more than a pipe holds.
    for _ in 0..600 {
        open(listener.port).await;
    }
    listener.signal(Signal::TERM);
    assert!(listener.exit().await.success());
    assert!(listener.stderr().contains("without the access log's last lines"));
}

#[tokio::test]
async fn each_kind_of_server_publishes_its_traffic_and_an_idle_one_writes_nothing() {
    let cluster = Cluster::shared().await;
    let programs = Greeter::many(2).await;
    let admin = free_port().unwrap();
    let idle = cluster.server("").await;
    let record_of = async |port: u16| {
        cluster.records().await.into_iter().find(|(record, _)| record["port"] == port).unwrap()
    };
    let _pinging = Client::new(vec![idle.address()]).connect().await.unwrap();
    cluster.settles(std::slice::from_ref(&idle), 1).await;
    let version = record_of(idle.port).await.1.version;

    let framed = cluster.server("").await;
    let forwarder = cluster.forward(programs[0].port, "--plain").await;
    let _observer = cluster.observe(programs[1].port, &format!("--admin {admin}")).await;
    let session = Client::new(vec![framed.address()]).connect().await.unwrap();
    session.call(vec![0; 500_000]).await.unwrap();
    let mut streams = [open(forwarder.port).await.0, open(programs[1].port).await.0];
    for stream in &mut streams {
        let (mut input, mut output) = stream.split();
        let mut echo = vec![0; 500_000];
        tokio::try_join!(output.write_all(&[0; 500_000]), input.read_exact(&mut echo)).unwrap();
    }
    let mut unseen = vec![framed.port, forwarder.port, programs[1].port];
    eventually("traffic in each record", async || {
        for (record, _) in cluster.records().await {
            unseen.retain(|port| {
                record["port"] != *port || record["zklb"]["traffic"].as_u64() < Some(10_000)
            });
        }
        unseen.is_empty()
    })
    .await;
    let observed = async || metric(admin, "zklb_server_bytes_total", &[]).await;
    eventually_eq("the observed bytes", 1_000_002.0, observed).await;
    assert_eq!(record_of(idle.port).await.1.version, version);
}
