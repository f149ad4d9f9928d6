//! Downloads, and the HTTP/2 clients that a GOAWAY can hurt.

use std::fs;
use std::process::Command;

use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::time::sleep;
use zklb_localzk::free_port;
use zklb_testkit::stock::{Clients, Fleet, StockServer};
use zklb_testkit::{Cluster, Pki, Process, Program, Signal, eventually};

use super::REVIEWS;

#[tokio::test]
async fn downloads_that_look_like_frames_are_whole_though_their_forwarder_is_stopped() {
    let cluster = Cluster::shared().await;
    let folder = TempDir::new().unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let block = Vec::from_iter((0..250_000).flat_map(|_| rng.u32(..2).to_le_bytes()));
    let numbers = block.repeat(48);
    fs::write(folder.path().join("numbers"), &numbers).unwrap();
    let nghttpd =
        format!("/usr/sbin/nghttpd --no-tls -a 127.0.0.1 -d {} PORT", folder.path().display());
    let program = Program::start(free_port().unwrap(), &nghttpd, "").await;
    let flags = "--protocol http2 --plain --drain-timeout 1m";
    let mut forwarder = cluster.forward(program.port, flags).await;

    let files = Vec::from_iter((0..4).map(|index| folder.path().join(index.to_string())));
    let url = format!("http://127.0.0.1:{}/numbers", forwarder.port);
    let download = |file| {
        let mut curl = Command::new("curl");
        curl.args("--http2-prior-knowledge --noproxy * -sS --limit-rate 9M -o".split(' '));
        Process::spawn(curl.arg(file).arg(&url))
    };
    let downloads = Vec::from_iter(files.iter().map(download));
    eventually("the downloads to begin", async || files.iter().all(|file| file.exists())).await;
    forwarder.signal(Signal::TERM);

    for (mut download, file) in downloads.into_iter().zip(files) {
        assert!(download.exit().await.success());
        assert!(fs::read(file).unwrap() == numbers);
    }
    assert!(forwarder.exit().await.success());
}

/// All the clients begin on one server. When a second joins, the `graceful` ones must move to it, and no other may.
async fn only_the_graceful_move(
    fleet: &mut Fleet<'_>,
    graceful: Vec<Clients>,
    others: Vec<Clients>,
) {
    join_all(graceful.iter().chain(&others).map(|clients| clients.arrive(fleet.ports()))).await;
    fleet.add().await;
    join_all(graceful.iter().map(|clients| clients.arrive(&fleet.ports()[1..]))).await;
    sleep(REVIEWS).await;
    for clients in &others {
        assert_eq!(clients.counts(fleet.ports())[1], 0);
    }
    let mut all = Vec::from_iter(graceful.into_iter().chain(others));
    join_all(all.iter_mut().map(Clients::finish_unharmed)).await;
}

#[tokio::test]
async fn a_join_moves_grpcio_grpc_java_and_go_and_fails_no_call_of_theirs_or_of_tonic_or_httpx() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::start(&cluster, StockServer::Grpcio, 1, Some("--protocol grpc")).await;
    let listener = cluster.listener("").await;
    let port = listener.port;
    let graceful = vec![
        Clients::grpcio(port, 3),
        Clients::grpc_java(port, 3),
        Clients::go(port, 3, "grpc"),
        Clients::go(port, 3, "http"),
    ];
    let others = vec![
        Clients::tonic(port, 4, "mixed"),
        Clients::tonic(port, 4, "unary"),
        Clients::httpx(port, 4, "overlapping"),
        Clients::httpx(port, 4, "occasional"),
    ];
    only_the_graceful_move(&mut fleet, graceful, others).await;
}

#[tokio::test]
async fn a_join_fails_no_call_of_the_jdks_client() {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    // A JVM's first handshake can be slow on a busy machine, and after a failure that client keeps to HTTP/1.1.
    let flags =
        format!("--protocol http2 --plain --hello-timeout 1m {}", pki.identity("tls", "server"));
    let mut fleet = Fleet::start(&cluster, StockServer::Grpcio, 1, Some(&flags)).await;
    let haproxy = fleet.haproxy("leastconn", "").await;
    let graceful = Clients::grpcio_tls(haproxy.port, 2, &pki.path("ca.crt"));
    let jdk = Clients::jdk(haproxy.port, 8, &pki.path("ca.crt"));
    only_the_graceful_move(&mut fleet, vec![graceful], vec![jdk]).await;
}
