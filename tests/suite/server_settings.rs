//! A server's setting either has its effect or is refused, and none is repeated if it may be a secret.

use std::num::NonZeroU32;
use std::process::Command;

use tokio::net::TcpSocket;
use zklb_localzk::free_port;
use zklb_server::{Acceptor, BindError, Builder, Server, StreamProtocol};
use zklb_sidecar::{Forwarder, Observer};
use zklb_testkit::{Process, WorkServer, binary, true_count};

use crate::streams::is_reset;

/// A `work-server` with no ZooKeeper, whose program at `PORT` is not there either.
fn command(flags: &str) -> Command {
    WorkServer::unregistered_command(&flags.replace("PORT", &free_port().unwrap().to_string()))
}

fn is_unused(error: impl ToString, setting: &str) {
    let error = error.to_string();
    assert!(error.starts_with(&format!("{setting} would have no effect")), "{error}");
}

#[tokio::test]
async fn a_setting_for_another_kind_of_server_is_an_error() {
    let new = Server::builder;
    let program = || format!("127.0.0.1:{}", free_port().unwrap()).parse().unwrap();
    let of_sessions = [
        ("max_frame", new().max_frame(4096)),
        ("max_buffered", new().max_buffered(4096)),
        ("max_requests", new().max_requests(NonZeroU32::MIN)),
        ("stateless", new().stateless(true)),
    ];
    for (name, settings) in of_sessions {
        is_unused(Acceptor::bind(settings.clone(), 0).await.unwrap_err(), name);
        is_unused(Forwarder::builder(program()).bind(settings, 0).await.unwrap_err(), name);
    }
    is_unused(Acceptor::bind(new().max_hello(1 << 20), 0).await.unwrap_err(), "max_hello");
    let consent = || new().rebalance_streams(true);
    is_unused(Acceptor::bind(consent(), 0).await.unwrap_err(), "rebalance_streams");
    is_unused(consent().bind(0).await.unwrap_err(), "rebalance_streams");
    let followed: Builder = new().stream_protocol(StreamProtocol::Grpc);
    assert!(matches!(followed.bind(0).await, Err(BindError::Unused { .. })));
    let with_hello = Forwarder::builder(program()).accept_proxy(true);
    is_unused(with_hello.bind(new(), 0).await.unwrap_err(), "accept_proxy");
    if cfg!(target_os = "linux") {
        let guarded = new().allow("10.0.0.0/8".parse::<zklb_server::Networks>().unwrap());
        is_unused(Observer::new(program(), guarded).await.unwrap_err(), "allow");
    }
}

#[tokio::test]
async fn no_flag_is_ignored_in_silence_though_its_variable_may_be_meant_for_another_command() {
    for (flags, cause) in [
        ("--observe PORT --allow 10.0.0.0/8", "--allow cannot be used with --observe"),
        ("--allow 10.0.0.*", "is neither an IP address nor a network"),
    ] {
        let mut refused = Process::spawn(&mut command(flags));
        assert_eq!(refused.exit().await.code(), Some(2));
        assert!(refused.stderr().contains(cause), "{}", refused.stderr());
    }
    for (flags, warning) in [
        ("--forward PORT --protocol mqtt --rebalance-tolerance 5%", "without --rebalance-streams"),
        ("--forward PORT --plain --max-hello 9KiB", "--max-hello has no effect with --plain"),
        ("--ha --rebalance-rate 5", "--rebalance-rate has no effect with --ha"),
    ] {
        WorkServer::start(command(flags), free_port().unwrap()).await.logs(warning).await;
    }
    let mut forwarder = command("--forward PORT --plain");
    forwarder.envs([("ZKLB_MAX_FRAME", "4KiB"), ("ZKLB_MAX_HELLO", "9KiB")]);
    WorkServer::start(forwarder, free_port().unwrap()).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn allow_admits_only_its_networks_to_a_framed_server_and_does_not_imply_loopback() {
    let server = WorkServer::unregistered("--allow 192.0.2.0/24,127.0.0.1").await;
    assert_eq!(true_count(server.port).await, 0);
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 2], 0).into()).unwrap();
    if let Ok(mut stream) = socket.connect(([127, 0, 0, 1], server.port).into()).await {
        is_reset(&mut stream).await;
    }
    server.logs("it is not in the allowed networks, 192.0.2.0/24,127.0.0.1/32").await;
}

#[tokio::test]
async fn a_mistyped_check_is_refused_without_its_password() {
    let mistyped = r"AUTH hunter2\q\n";
    let folder = tempfile::TempDir::new().unwrap();
    let file = folder.path().join("agent.toml");
    std::fs::write(&file, format!("[[server]]\nforward = 9\ncheck-send = '{mistyped}'")).unwrap();
    let mut commands = [(); 3].map(|()| command("--forward PORT"));
    commands[0].env("ZKLB_CHECK_SEND", mistyped);
    commands[1].args(["--check-send", mistyped]);
    commands[2].args(["--check-send", "AUTH", "hunter2"]);
    let mut agent = binary("zklb");
    agent.args(["agent", "--check", "--config"]).arg(file);
    for mut command in commands.into_iter().chain([agent]) {
        let mut refused = Process::spawn(&mut command);
        assert!(!refused.exit().await.success());
        let said = refused.stderr();
        assert!(said.contains("check-send") && !said.contains("hunter2"), "{said}");
    }
}
