//! A listener's spare connections to far forwarders, and the client's bytes that go ahead of the welcome.

mod early_data;

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use zklb_localzk::free_port;
use zklb_testkit::procfs::established;
use zklb_testkit::{
    Cluster, Fault, Greeter, Pki, Proxy, Signal, Traffic, Upgradable, eventually, eventually_eq,
    greeted, in_time, true_count,
};

/// Far enough for spares, even on loopback.
const DISTANCE: Duration = Duration::from_millis(20);

/// A forwarder whose answers are late.
struct FarForwarder<'a> {
    process: Upgradable<'a>,
    port: u16,
    way: Proxy,
}

impl<'a> FarForwarder<'a> {
    async fn start(cluster: &'a Cluster, program: u16, flags: &str) -> Self {
        let port = free_port().unwrap();
        let way = Proxy::start(port);
        way.set(Fault::Late(DISTANCE));
        let flags = format!(
            "--forward {program} --port {port} --advertise {} --check-timeout 1m {flags}",
            way.address()
        );
        let process = Upgradable::start(cluster, "work-server", &flags).await;
        cluster.reaches(way.port(), "up").await;
        Self { process, port, way }
    }
}

#[tokio::test]
async fn a_spare_is_no_load_reaches_no_program_and_is_kept_only_to_a_far_forwarder() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let forwarder = FarForwarder::start(&cluster, program.port, "").await;
    let listener = cluster.listener("").await;
    for _ in 0..5 {
        greeted(listener.port).await.unwrap();
    }
    program.holds(0).await;
    eventually_eq("the spares", 1, async || established(forwarder.port)).await;
    assert_eq!(true_count(forwarder.port).await, 0);

    forwarder.way.set(Fault::None);
    eventually_eq("the spares", 0, async || established(forwarder.port)).await;
}

#[tokio::test]
async fn a_far_forwarder_passes_the_first_bytes_on_before_its_welcome_has_arrived() {
    let cluster = Cluster::shared().await;
    let program = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let forwarder = FarForwarder::start(&cluster, program.local_addr().unwrap().port(), "").await;
    let listener = cluster.listener("--connect-timeout 1m").await;
    // The first attempts have no spare, and a busy machine can make the forwarder seem unresponsive.
    eventually("early data", async || {
        forwarder.way.set(Fault::LoseReplies);
        let mut client = TcpStream::connect(("127.0.0.1", listener.port)).await.unwrap();
        client.write_all(b"?").await.unwrap();
        let mut request = std::pin::pin!(async {
            loop {
                let (mut server, _) = program.accept().await.unwrap();
                if let Ok(byte) = server.read_u8().await {
                    return (server, byte);
                }
            }
        });
        let early = timeout(DISTANCE * 5, &mut request).await.ok();
        let is_early = early.is_some();
        forwarder.way.set(Fault::Late(DISTANCE));
        let (mut server, byte) = match early {
            Some(request) => request,
            None => in_time("the request", request).await,
        };
        server.write_all(&[byte, b'!']).await.unwrap();
        assert_eq!(in_time("the reply", client.read_u16()).await.unwrap().to_be_bytes(), *b"?!");
        client.shutdown().await.unwrap();
        assert_eq!(
            in_time("the end", server.read(&mut [0])).await.unwrap(),
            0,
            "a byte came twice"
        );
        sleep(DISTANCE * 3).await;
        is_early
    })
    .await;
}

#[tokio::test]
async fn upgrades_a_cap_and_a_stop_of_far_forwarders_fail_no_new_connection() {
    let pki = Pki::default();
    for [near, far] in
        [[String::new(), String::new()], ["client", "server"].map(|it| pki.mutual(it))]
    {
        let cluster = Cluster::shared().await;
        let mut traffic = Traffic::start();
        let mut first = FarForwarder::start(&cluster, traffic.port, &far).await;
        let capped = format!("{far} --max-connections 1");
        let _capped = FarForwarder::start(&cluster, traffic.port, &capped).await;
        let _other = FarForwarder::start(&cluster, traffic.port, &far).await;
        let listener = cluster.listener(&format!("{near} --connect-timeout 1m")).await;
        traffic.start_arrivals(listener.port, 40);
        for _ in 0..3 {
            sleep(Duration::from_millis(500)).await;
            first.process.upgrade().await;
            traffic.flows("after an upgrade").await;
        }
        sleep(Duration::from_millis(500)).await;
        first.process.signal(Signal::TERM);
        assert!(first.process.exit().await.success());
        assert!(!first.process.stderr().contains("WARN"), "{}", first.process.stderr());
        traffic.flows("after the stop").await;
        traffic.finish().await;
    }
}
