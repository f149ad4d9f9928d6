//! grpcio's channels, with unary and streaming calls and the default retries.

use std::time::Duration;

use futures_util::stream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use zklb_server::{Acceptor, Server, StreamProtocol};
use zklb_testkit::stock::tonic_client::{channel, streaming_call};
use zklb_testkit::stock::{Clients, Fleet, StockServer, serve_tonic};
use zklb_testkit::{Cluster, Pki, Process, eventually, in_time};

const CHANNELS: u32 = 60;

/// Adds a server and then restarts each in turn.
async fn deploy_is_level_and_fails_no_call(fleet: &mut Fleet<'_>, mut clients: Clients) {
    clients.level(fleet.ports()).await;
    fleet.add().await;
    clients.level(fleet.ports()).await;
    for index in 0..fleet.ports().len() {
        fleet.restart(index, &clients).await;
        clients.level(fleet.ports()).await;
    }
    clients.finish_unharmed().await;
}

#[tokio::test]
async fn behind_a_listener_a_deploy_is_level_and_fails_no_call() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::start(&cluster, StockServer::Grpcio, 3, Some("--protocol grpc")).await;
    let listener = cluster.listener("").await;
    deploy_is_level_and_fails_no_call(&mut fleet, Clients::grpcio(listener.port, CHANNELS)).await;
}

#[tokio::test]
async fn behind_a_random_balancer_a_deploy_is_level_and_fails_no_call() {
    let cluster = Cluster::shared().await;
    let flags = "--protocol grpc --plain";
    let mut fleet = Fleet::start(&cluster, StockServer::Grpcio, 3, Some(flags)).await;
    let haproxy = fleet.haproxy("random", "").await;
    deploy_is_level_and_fails_no_call(&mut fleet, Clients::grpcio(haproxy.port, CHANNELS)).await;
}

/// grpcio refuses a server that does not choose `h2` by ALPN.
#[tokio::test]
async fn channels_move_between_plain_forwarders_that_end_tls_after_a_proxy_header() {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let flags = format!("--protocol grpc --plain --accept-proxy {}", pki.identity("tls", "server"));
    let mut fleet = Fleet::start(&cluster, StockServer::Grpcio, 1, Some(&flags)).await;
    let haproxy = fleet.haproxy("leastconn", "send-proxy-v2").await;
    let mut clients = Clients::grpcio_tls(haproxy.port, 12, &pki.path("ca.crt"));
    clients.level(fleet.ports()).await;
    fleet.add().await;
    clients.level(fleet.ports()).await;
    clients.finish_unharmed().await;
}

#[tokio::test]
async fn an_ordered_drain_waits_for_a_call_that_outlasts_the_drain_timeout() {
    let cluster = Cluster::shared().await;
    let flags = "--protocol grpc --drain-timeout 1s";
    let _fleet = Fleet::start(&cluster, StockServer::Grpcio, 2, Some(flags)).await;
    let listener = cluster.listener("").await;
    let (requests, mut queued) = mpsc::channel(1);
    requests.send(String::new()).await.unwrap();
    let channel = channel(listener.port);
    let call = streaming_call(&channel, stream::poll_fn(move |cx| queued.poll_recv(cx)));
    let mut replies = in_time("the call", call).await.unwrap();
    let first = replies.message().await.unwrap().unwrap();
    let (program, _) = first.split_once(' ').unwrap();

    let order = format!("drain 127.0.0.1:{program} --wait --timeout 5m --force");
    let mut drain = Process::spawn(&mut cluster.command("zklb", &order));
    let is_draining = async || cluster.zklb("status").await.unwrap().contains("draining");
    eventually("the drain", is_draining).await;
    sleep(Duration::from_secs(3)).await;
    requests.send(String::new()).await.unwrap();
    assert_eq!(replies.message().await.unwrap(), Some(first));
    assert!(drain.is_running());

    drop(requests);
    assert_eq!(replies.message().await.unwrap(), None);
    assert!(drain.exit().await.success());
}

/// A tonic server on an `Acceptor`. It never looks whether a stream is asked to leave.
struct Tonic {
    port: u16,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Tonic {
    async fn start(cluster: &Cluster) -> Self {
        let settings =
            Server::builder().register(cluster.service()).stream_protocol(StreamProtocol::Grpc);
        let acceptor = Acceptor::bind(settings, 0).await.unwrap();
        let port = acceptor.local_addr().port();
        let (stop, stopping) = oneshot::channel();
        acceptor.stop_on(async { _ = stopping.await });
        let monitor = acceptor.monitor();
        let task = tokio::spawn(serve_tonic(port, acceptor));
        eventually("its record", async || monitor.ready().is_ok()).await;
        Self { port, stop, task }
    }
}

#[tokio::test]
async fn tonic_servers_on_acceptors_level_and_stop_and_fail_no_call() {
    let cluster = Cluster::shared().await;
    let first = Tonic::start(&cluster).await;
    let listener = cluster.listener("").await;
    let mut clients = Clients::grpcio(listener.port, 12);
    clients.level(&[first.port]).await;

    let second = Tonic::start(&cluster).await;
    clients.level(&[first.port, second.port]).await;

    drop(first.stop);
    in_time("the first to end", first.task).await.unwrap();
    clients.level(&[second.port]).await;
    clients.finish_unharmed().await;
}
