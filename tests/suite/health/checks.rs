//! The kinds of health check, against stock programs.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use axum::http::StatusCode;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use zklb_localzk::free_port;
use zklb_testkit::stock::StockServer;
use zklb_testkit::{
    Cluster, Greeter, Namespace, Process, Program, Signal, Upgradable, eventually, eventually_eq,
};

const OFTEN: &str = "--check-interval 100ms --check-timeout 20s";

#[tokio::test]
async fn the_default_check_of_each_protocol_passes_a_strict_program_and_fails_a_frozen_one() {
    let cluster = Cluster::shared().await;
    let port = || free_port().unwrap();
    let with_logins = "listener PORT 127.0.0.1\nallow_anonymous false";
    let with_keepalive = "listener PORT 127.0.0.1\nallow_anonymous true\nmax_keepalive 10";
    for (protocol, program) in [
        ("mqtt", Program::start(port(), "/usr/sbin/mosquitto -c config", with_logins).await),
        ("mqtt", Program::start(port(), "/usr/sbin/mosquitto -c config", with_keepalive).await),
        ("websocket", StockServer::CurrentWebsockets.start(port()).await),
        (
            "http2",
            Program::start(port(), "/usr/sbin/nghttpd --no-tls --address 127.0.0.1 PORT", "").await,
        ),
        // This one has no health service.
        ("grpc", StockServer::Grpcio.start(port()).await),
    ] {
        let flags = format!(
            "--protocol {protocol} --check-interval 100ms --check-timeout 500ms --check-failures 1"
        );
        let _observer = cluster.observe(program.port, &flags).await;
        assert_eq!(cluster.reaches(program.port, "up").await["observed"], true, "{protocol}");
        program.signal(Signal::STOP);
        assert_eq!(
            cluster.reaches(program.port, "down").await["down"]["cause"],
            "no answer within 500ms"
        );
    }
}

#[tokio::test]
async fn a_program_of_another_protocol_is_down_for_that_cause_unless_only_its_port_is_checked() {
    let cluster = Cluster::shared().await;
    let programs = Greeter::many(2).await;
    let _strict = cluster.observe(programs[0].port, &format!("--protocol mqtt {OFTEN}")).await;
    let _lenient = cluster.observe(programs[1].port, "--protocol mqtt --check-tcp").await;
    let down = cluster.reaches(programs[0].port, "down").await;
    assert_eq!(down["down"]["cause"], "it does not answer in MQTT, or not in the clear");
    cluster.reaches(programs[1].port, "up").await;
}

#[tokio::test]
async fn an_http_check_on_another_port_needs_a_good_status_and_the_programs_own_port() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let port = program.port;
    let status = Arc::new(AtomicU16::new(204));
    let current = status.clone();
    let answer =
        move || std::future::ready(StatusCode::from_u16(current.load(Ordering::Relaxed)).unwrap());
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!(":{}/healthz?token=sesame", socket.local_addr().unwrap().port());
    let app = axum::Router::new().route("/healthz", axum::routing::get(answer));
    let _health = AbortOnDropHandle::new(tokio::spawn(axum::serve(socket, app).into_future()));
    let observer = cluster.observe(port, &format!("--check-http {url} {OFTEN}")).await;
    cluster.reaches(port, "up").await;

    status.store(404, Ordering::Relaxed);
    assert_eq!(
        cluster.reaches(port, "down").await["down"]["cause"],
        "it answers the check with HTTP status 404"
    );
    status.store(200, Ordering::Relaxed);
    cluster.reaches(port, "up").await;
    drop(program);
    assert_eq!(cluster.reaches(port, "down").await["down"]["cause"], "it refuses connections");
    assert!(!observer.stderr().contains("sesame"));
}

#[tokio::test]
async fn a_check_command_decides_by_its_status_and_is_no_load_and_leaves_nothing_running() {
    let cluster = Cluster::shared().await;
    let redis = Program::redis().await;
    let folder = TempDir::new().unwrap();
    let script = folder.path().join("check");
    let set = |text: &str| {
        fs::write(script.with_extension("new"), text).unwrap();
        fs::rename(script.with_extension("new"), &script).unwrap();
    };
    set(
        "test -z \"$ZKLB_ZK\" && redis-cli -h $ZKLB_PROGRAM_HOST -p $ZKLB_PROGRAM_PORT blpop nothing 0.1",
    );
    let flags = format!("--observe {} --check-interval 50ms --check-timeout 2s", redis.port);
    let mut command = cluster.command("work-server", &flags);
    let _observer =
        Process::spawn(command.arg("--check-command").arg(format!(". {}", script.display())));
    cluster.reaches(redis.port, "up").await;
    for _ in 0..20 {
        assert_eq!(cluster.published().await, [(redis.port, 0)]);
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }

    set("echo sesame; exit 3");
    assert_eq!(
        cluster.reaches(redis.port, "down").await["down"]["cause"],
        "its check command ends with status 3"
    );
    let pid_file = folder.path().join("pid");
    set(&format!("sleep 600 & test -e {0} || echo $! >{0}; wait", pid_file.display()));
    let cause = async || cluster.reaches(redis.port, "down").await["down"]["cause"].take();
    eventually_eq("the cause", "no answer within 2s", cause).await;
    let status = format!("/proc/{}/stat", fs::read_to_string(pid_file).unwrap().trim());
    eventually("the end of the command's child", async || {
        fs::read_to_string(&status).ok().is_none_or(|it| it.contains(") Z"))
    })
    .await;
}

#[tokio::test]
async fn a_check_command_gets_none_of_the_sockets_that_its_process_has_taken_over() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let folder = TempDir::new().unwrap();
    let port = free_port().unwrap();
    let table = zklb_testkit::forwarder_table(&cluster.name, port, program.port);
    let seen = folder.path().join("seen");
    let check = format!("check-command = 'ls -l /proc/$$/fd/ >>{}'", seen.display());
    let config =
        format!("{table}plain = true\ncheck-interval = '50ms'\ncheck-timeout = '20s'\n{check}");
    let mut agent = Upgradable::agent(&cluster, &config).await;
    cluster.reaches(port, "up").await;
    let _stream = zklb_testkit::greeted(port).await.unwrap();
    assert_eq!(agent.upgrade().await, 1);
    fs::write(&seen, "").unwrap();
    eventually("two more checks", async || {
        fs::read_to_string(&seen).unwrap().matches("total").count() > 2
    })
    .await;
    assert!(!fs::read_to_string(&seen).unwrap().contains("socket:"));
}

/// With a source after `dns`, as `myhostname` is on RHEL, glibc reports a silent name server as "no such name".
#[tokio::test]
async fn a_program_stays_up_when_a_silent_name_server_is_followed_by_another_source_of_names() {
    Namespace::run(async |machine| {
        let cluster = Cluster::start(1).await;
        let _program = Greeter::on("127.0.0.3", 7001).await;
        fs::write("/etc/nsswitch.conf", "hosts: files dns files\n").unwrap();
        machine.set_hosts("127.0.0.3 store.test");
        let forwarder = cluster.server(&format!("--forward store.test:7001 {OFTEN}")).await;
        machine.set_hosts("");
        forwarder.logs("no name server answers for store.test; using its last addresses").await;
        assert!(!forwarder.stderr().contains("is down"));
    })
    .await;
}
