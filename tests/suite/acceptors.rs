//! `Acceptor` and `Connector`, with each other and with the sidecars and libraries that they work with.

use std::io::ErrorKind;
use std::num::NonZeroU32;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use futures_util::future::try_join_all;
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client as HttpClient;
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use zklb_client::{
    Address, BreakerMode, BreakerState, Bytes, ConnectError, Connector, Policy, Stream,
};
use zklb_localzk::free_port;
use zklb_server::{Acceptor, Builder, Monitor, Server};
use zklb_testkit::{Cluster, Greeter, Pki, eventually, eventually_eq, greeted, in_time, spread};

/// Greets each stream with its port, and holds it until its client hangs up or it is asked to leave.
struct Greeting {
    address: Address,
    monitor: Monitor,
    /// Dropping it stops the server.
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Greeting {
    async fn start(settings: Builder) -> Self {
        let server = Self::on(Acceptor::bind(settings, 0).await.unwrap());
        eventually("its record", async || server.monitor.ready().is_ok()).await;
        server
    }

    fn on(mut acceptor: Acceptor) -> Self {
        let (stop, stopped) = oneshot::channel();
        let address = acceptor.local_addr();
        let monitor = acceptor.monitor();
        acceptor.stop_on(async { _ = stopped.await });
        let task = tokio::spawn(async move {
            while let Some(mut stream) = acceptor.accept().await {
                let asked = stream.asked_to_leave();
                tokio::spawn(async move {
                    tokio::select! {
                        _ = async { stream.write_u16(address.port()).await.and(stream.read_u8().await) } => {}
                        () = asked => {}
                    }
                });
            }
        });
        Self { address: address.into(), monitor, stop, task }
    }

    fn count(&self) -> u32 {
        let metrics = self.monitor.metrics();
        let line = metrics
            .lines()
            .find(|line| line.split([' ', '{']).next() == Some("zklb_server_sessions"));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    async fn holds(&self, count: u32) {
        eventually_eq("an acceptor's count", count, async || self.count()).await;
    }
}

fn registered(cluster: &Cluster) -> Builder {
    Server::builder().register(cluster.service())
}

/// Opens `count` streams at once, each of which must be greeted by the server that it names.
async fn open(connector: &Connector, count: usize) -> Vec<Stream> {
    let one = async |_| {
        let mut stream = connector.connect().await?;
        assert_eq!(in_time("a greeting", stream.read_u16()).await.unwrap(), stream.server().port());
        Ok::<_, ConnectError>(stream)
    };
    try_join_all((0..count).map(one)).await.unwrap()
}

#[tokio::test]
async fn streams_land_by_weight_beside_direct_connections_and_count_until_they_are_dropped() {
    let cluster = Cluster::shared().await;
    let settings = registered(&cluster).rebalance(false);
    let light = Greeting::start(settings.clone()).await;
    let heavy = Greeting::start(settings.weight(NonZeroU32::new(3).unwrap())).await;
    let _direct = try_join_all((0..20).map(|_| greeted(light.address.port()))).await.unwrap();
    let published = async || cluster.published().await.iter().map(|(_, count)| count).sum::<u32>();
    eventually_eq("the published total", 20, published).await;

    let connector = Connector::new(cluster.service());
    let mut streams = Vec::new();
    for _ in 0..100 {
        streams.extend(open(&connector, 1).await);
    }
    assert!(
        light.count().abs_diff(30) <= 2 && light.count() + heavy.count() == 120,
        "{}",
        light.count()
    );
    assert_eq!(connector.streams_by_server().iter().map(|(_, count)| count).sum::<u32>(), 100);
    drop(streams);
    eventually_eq("the published total", 20, published).await;
}

#[tokio::test]
async fn the_cap_is_exact_and_a_live_one_sheds_what_is_over_it() {
    let cluster = Cluster::shared().await;
    let server = Greeting::start(registered(&cluster).max_connections(NonZeroU32::new(5))).await;
    let connector =
        Connector::builder(cluster.service()).connect_timeout(Duration::from_millis(500));
    let _streams = open(&Connector::new(cluster.service()), 5).await;
    assert_eq!(
        greeted(server.address.port()).await.unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert!(
        server
            .monitor
            .metrics()
            .lines()
            .any(|line| line.contains(r#"reason="full""#) && line.ends_with(" 1"))
    );
    eventually_eq("the record", [(server.address.port(), 5)], async || cluster.published().await)
        .await;
    let connector = connector.build_connector();
    eventually_eq("a refusal", Some(ConnectError::AllFull), async || {
        connector.connect().await.err()
    })
    .await;

    cluster.zklb("config set max-connections 2").await.unwrap();
    server.holds(2).await;
}

#[tokio::test]
async fn a_drain_empties_an_acceptor_and_a_stop_deregisters_it() {
    let cluster = Cluster::shared().await;
    let old = Greeting::start(registered(&cluster)).await;
    let new = Greeting::start(registered(&cluster)).await;
    let connector = Connector::new(cluster.service());
    let _streams = open(&connector, 10).await;
    cluster.zklb(&format!("drain {} --wait", old.address)).await.unwrap();
    assert_eq!(old.count(), 0);
    eventually("a direct connection to be refused", async || {
        greeted(old.address.port()).await.is_err()
    })
    .await;
    assert!(open(&connector, 10).await.iter().all(|stream| *stream.server() == new.address));

    drop(new.stop);
    in_time("the stop", new.task).await.unwrap();
    assert_eq!(cluster.published().await, [(old.address.port(), 0)]);
}

#[tokio::test]
async fn a_stream_that_outlasts_its_dropped_acceptors_drain_timeout_fails_and_resets_its_peer() {
    let mut acceptor =
        Acceptor::bind(Server::builder().drain_timeout(Duration::from_millis(200)), 0)
            .await
            .unwrap();
    let address = acceptor.local_addr();
    let stopped = acceptor.stopped();
    let mut peer = TcpStream::connect(address).await.unwrap();
    let mut stream = acceptor.accept().await.unwrap();
    let mut other_peer = TcpStream::connect(address).await.unwrap();
    let unpolled = acceptor.accept().await.unwrap();
    assert_eq!(stream.peer(), peer.local_addr().unwrap());

    drop(acceptor);
    assert_eq!(
        in_time("the cut", stream.read_u8()).await.unwrap_err().kind(),
        ErrorKind::ConnectionAborted
    );
    drop(stream);
    assert_eq!(peer.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    in_time("the stop", stopped).await;
    drop(unpolled);
    assert_eq!(other_peer.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert!(TcpStream::connect(address).await.is_err());
}

#[tokio::test]
async fn under_mutual_tls_only_a_verified_client_is_counted() {
    let cluster = Cluster::shared().await;
    let (client, server) = Pki::default().sides();
    let mut acceptor = Acceptor::bind(registered(&cluster).tls(server), 0).await.unwrap();
    let mut stranger = TcpStream::connect(acceptor.local_addr()).await.unwrap();
    stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();

    let connector = Connector::builder(cluster.service()).tls(client).build_connector();
    let (near, far) = tokio::join!(connector.connect(), in_time("a stream", acceptor.accept()));
    let mut near = near.unwrap();
    let mut far = far.unwrap();
    assert!(far.client_certificate().is_some() && far.peer() != stranger.local_addr().unwrap());
    near.write_u8(7).await.unwrap();
    assert_eq!(far.read_u8().await.unwrap(), 7);
    eventually_eq("the record", [(acceptor.local_addr().port(), 1)], async || {
        cluster.published().await
    })
    .await;
}

#[tokio::test]
async fn a_connector_keeps_to_its_zone_its_keys_and_its_breakers() {
    let cluster = Cluster::shared().await;
    let start = |zone| Greeting::start(registered(&cluster).zone(zone).rebalance(false));
    let servers = [start("a").await, start("b").await, start("b").await];
    let is_on =
        |streams: Vec<Stream>, server: &Address| streams.iter().all(|it| it.server() == server);

    let zoned = Connector::builder(cluster.service()).zone("a").build_connector();
    assert!(is_on(open(&zoned, 10).await, &servers[0].address));
    zoned.force_breaker(&servers[0].address, BreakerMode::Open);
    assert!(open(&zoned, 10).await.iter().all(|it| *it.server() != servers[0].address));

    let hashing = || Connector::builder(cluster.service()).policy(Policy::Hash).build_connector();
    let home = hashing().with_key("room-7").connect().await.unwrap().server().clone();
    assert!(is_on(open(&hashing().with_key("room-7"), 10).await, &home));
    assert!(!is_on(open(&hashing(), 50).await, &home), "streams with no key went to one server");

    let dead: Address = format!("127.0.0.1:{}", free_port().unwrap()).parse().unwrap();
    let fixed =
        Connector::builder(vec![dead.clone(), home.clone()]).breaker_dials(1).build_connector();
    assert!(is_on(open(&fixed, 10).await, &home));
    assert!(fixed.breakers().contains(&(dead, BreakerState::Open)));
}

#[tokio::test]
async fn a_connector_reaches_a_forwarder_and_a_listener_reaches_an_acceptor() {
    let cluster = Cluster::shared().await;
    let program = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let forwarder = cluster.forward(program.local_addr().unwrap().port(), "--proxy-protocol").await;
    let _stream = Connector::new(cluster.service()).connect().await.unwrap();
    let mut header = [0; 28];
    program.accept().await.unwrap().0.read_exact(&mut header).await.unwrap();
    assert_eq!(
        (&header[16..20], &header[26..]),
        (&[127, 0, 0, 1][..], &forwarder.port.to_be_bytes()[..])
    );
    drop(forwarder);

    let cluster = Cluster::shared().await;
    let greeter = Greeter::start().await;
    let _forwarder = cluster.forward(greeter.port, "").await;
    assert_eq!(
        Connector::new(cluster.service()).connect().await.unwrap().read_u16().await.unwrap(),
        greeter.port
    );
    let server = Greeting::start(registered(&cluster)).await;
    let streams = cluster.listener("").await.open(20).await;
    assert!(streams.iter().any(|(port, _)| *port == server.address.port()));
}

#[tokio::test]
async fn axum_serves_an_existing_listener_and_hyper_spreads_its_connections() {
    let cluster = Cluster::shared().await;
    let mut stops = Vec::new();
    for name in ["0", "1"] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let acceptor = Acceptor::from_listener(registered(&cluster), listener).unwrap();
        let (stop, stopping) = oneshot::channel::<()>();
        let stopped = acceptor.stopped();
        acceptor.stop_on(async { _ = stopping.await });
        let closed = acceptor.closed();
        let serve = axum::serve(acceptor, Router::new().route("/", get(name)));
        tokio::spawn(serve.with_graceful_shutdown(closed).into_future());
        stops.push((stop, stopped));
    }
    eventually_eq("the records", 2, async || cluster.records().await.len()).await;

    // Each client keeps one connection alive.
    let connector = Connector::new(cluster.service());
    let mut clients = Vec::new();
    let mut counts = [0; 2];
    for _ in 0..20 {
        let client = clients.push_mut(
            HttpClient::builder(TokioExecutor::new()).build::<_, Empty<Bytes>>(connector.clone()),
        );
        let body = client
            .get("http://work/".parse().unwrap())
            .await
            .unwrap()
            .collect()
            .await
            .unwrap()
            .to_bytes();
        counts[usize::from(body[0] - b'0')] += 1;
    }
    assert!(spread(&counts) <= 2, "{counts:?}");
    for (stop, stopped) in stops {
        drop(stop);
        in_time("the stop", stopped).await;
    }
    assert_eq!(cluster.records().await.len(), 0);
}

#[tokio::test]
async fn a_tonic_server_takes_an_acceptor_and_ends_with_it() {
    let cluster = Cluster::shared().await;
    let acceptor = Acceptor::bind(registered(&cluster), 0).await.unwrap();
    let (stop, stopping) = oneshot::channel::<()>();
    acceptor.stop_on(async { _ = stopping.await });
    let knows_its_peer = |request: tonic::Request<()>| {
        request.remote_addr().map(|_| request).ok_or(tonic::Status::internal("no peer"))
    };
    let health = tonic::service::interceptor::InterceptedService::new(
        tonic_health::server::health_reporter().1,
        knows_its_peer,
    );
    let server =
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(health, acceptor));

    let endpoint = Endpoint::from_static("http://work");
    let channel = endpoint.connect_with_connector(Connector::new(cluster.service()));
    HealthClient::new(channel.await.unwrap()).check(HealthCheckRequest::default()).await.unwrap();
    drop(stop);
    in_time("the server to end", server).await.unwrap().unwrap();
    assert_eq!(cluster.records().await.len(), 0);
}
