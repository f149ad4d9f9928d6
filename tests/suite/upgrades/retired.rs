//! What a role passes to its successor, and what is left of it afterwards.

use std::env;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use zklb_localzk::free_port;
use zklb_testkit::{
    Cluster, Fault, Greeter, Pki, Proxy, Upgradable, eventually, eventually_eq, forwarder_table,
    greeted, in_time, listener_table, procfs,
};

use super::{assert_record_held, publishes, watch_record};
use crate::departures::{GOAWAY, SETTINGS, receives};
use crate::streams::{echoes, is_reset};

/// `flags` as keys of an agent's file.
fn keys(flags: &str) -> String {
    let words = Vec::from_iter(flags.split_whitespace());
    words.chunks(2).map(|pair| format!("{} = '{}'\n", &pair[0][2..], pair[1])).collect()
}

/// A program that echoes, and counts the checks that begin with a question mark.
async fn counting_program() -> (u16, Arc<AtomicU32>, AbortOnDropHandle<()>) {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = socket.local_addr().unwrap().port();
    let checks = Arc::<AtomicU32>::default();
    let counter = checks.clone();
    let serve = async move {
        while let Ok((mut stream, _)) = socket.accept().await {
            let counter = counter.clone();
            tokio::spawn(async move {
                while let Ok(byte) = stream.read_u8().await {
                    counter.fetch_add((byte == b'?').into(), Ordering::Relaxed);
                    let _ = stream.write_u8(byte).await;
                }
            });
        }
    };
    (port, checks, AbortOnDropHandle::new(tokio::spawn(serve)))
}

/// `scripts/check-release` runs this with more of each.
#[tokio::test]
async fn reloads_and_upgrades_beside_a_long_tls_stream_leave_nothing_behind() {
    let times = |variable, default| env::var(variable).map_or(default, |it| it.parse().unwrap());
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let (program, checks, _program) = counting_program().await;
    let [front, port] = [(); 2].map(|()| free_port().unwrap());
    let config = |round: u32| {
        let changed = format!("keepalive = '{}s'\n", 30 + round);
        let check = "check-send = '?'\ncheck-interval = '200ms'\ncheck-timeout = '1m'\n";
        [
            &changed,
            &listener_table(&cluster.name, front),
            &keys(&pki.mutual("client")),
            &forwarder_table(&cluster.name, port, program),
            &keys(&pki.mutual("server")),
            check,
        ]
        .concat()
    };
    let mut agent = Upgradable::agent(&cluster, &config(0)).await;
    publishes(&cluster, port, 0).await;
    let mut stream = TcpStream::connect(("127.0.0.1", front)).await.unwrap();
    echoes(&mut stream).await;
    publishes(&cluster, port, 1).await;
    let record = watch_record(&cluster, 1).await;
    let is_as_at_first = async || {
        eventually_eq("the listeners' znodes", 1, async || {
            cluster.children(&format!("/zklb/{}/listeners", cluster.name)).await.len()
        })
        .await;
        publishes(&cluster, port, 1).await;
        let began = Instant::now();
        checks.store(0, Ordering::Relaxed);
        sleep(Duration::from_secs(1)).await;
        let made = checks.load(Ordering::Relaxed);
        assert!(made <= began.elapsed().as_millis() as u32 / 200 + 1, "{made} checks");
    };

    // The first reload retires the roles that keep the stream.
    agent.reload(&config(1)).await.unwrap();
    is_as_at_first().await;
    let descriptors = procfs::descriptors(&agent);
    let reloads = times("RELOADS", 100);
    let mut memory = 0;
    for round in 1..=reloads {
        assert!(agent.reload(&config(1 + round)).await.unwrap().contains("2 changed"));
        if round == reloads / 2 {
            memory = procfs::resident(&agent);
        }
    }
    is_as_at_first().await;
    eventually("as few descriptors as before", async || procfs::descriptors(&agent) <= descriptors)
        .await;
    let grown = procfs::resident(&agent).saturating_sub(memory);
    println!(
        "{reloads} reloads: {descriptors} descriptors; {memory} bytes at half, {grown} more at the end"
    );
    assert!(grown < 2 << 20, "the second half of the reloads took {grown} bytes");

    let mut first = agent.replace().await;
    is_as_at_first().await;
    let descriptors = procfs::descriptors(&agent);
    for _ in 1..times("UPGRADES", 3) {
        // This waits for the exit of the process in between.
        agent.upgrade().await;
    }
    is_as_at_first().await;
    eventually("as few descriptors as before", async || procfs::descriptors(&agent) <= descriptors)
        .await;
    println!(
        "upgrades: {descriptors} descriptors and {} bytes at the end",
        procfs::resident(&agent)
    );
    echoes(&mut stream).await;
    assert_record_held(record).await;

    drop(stream);
    assert!(first.exit().await.success());
    publishes(&cluster, port, 0).await;
}

#[tokio::test]
async fn a_retired_forwarder_asks_its_tls_clients_to_leave_and_closes_them_when_its_successor_says()
{
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let program = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let flags = format!(
        "--forward {} --port 0 --protocol http2 --check-tcp --check-interval 50ms --on-down close {}",
        program.local_addr().unwrap().port(),
        pki.mutual("server")
    );
    let mut forwarder = Upgradable::start(&cluster, "work-server", &flags).await;
    let listener = cluster.listener(&pki.mutual("client")).await;
    let mut streams = Vec::new();
    for opening in [SETTINGS, b"not the protocol"] {
        let mut client = TcpStream::connect(("127.0.0.1", listener.port)).await.unwrap();
        let (mut server, _) = in_time("a connection", program.accept()).await.unwrap();
        let preface = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", SETTINGS].concat();
        client.write_all(&preface).await.unwrap();
        receives(&mut server, &preface).await;
        server.write_all(opening).await.unwrap();
        receives(&mut client, opening).await;
        streams.push((client, server));
    }
    let mut old = forwarder.replace().await;
    receives(&mut streams.remove(0).0, GOAWAY).await;

    drop(program);
    is_reset(&mut streams[0].0).await;
    assert!(old.exit().await.success());
}

#[tokio::test]
async fn an_upgraded_listener_goes_on_using_forwarders_that_are_cut_off_from_zookeeper() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let link = Proxy::start(cluster.ensemble.nodes()[0].port());
    let _forwarder = cluster
        .forward(program.port, &format!("--zk {} --session-timeout 2s", link.address()))
        .await;
    let port = free_port().unwrap();
    let mut listener =
        Upgradable::start(&cluster, "client-runner", &format!("--listen {port}")).await;
    let _before = greeted(port).await.unwrap();
    link.set(Fault::BlackHole);
    cluster.has_children(&cluster.folder(), 0).await;
    greeted(port).await.unwrap();

    for _ in 0..2 {
        listener.upgrade().await;
        greeted(port).await.unwrap();
    }
}
