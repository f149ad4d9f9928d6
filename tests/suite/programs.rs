//! Stock clients and servers, with zklb between them.

use std::process::Command;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use zklb_localzk::free_port;
use zklb_testkit::{Cluster, Process, Program, Signal, eventually, eventually_eq, in_time};

const PING: &str = r"--check-send PING\r\n --check-expect +PONG --check-interval 100ms";

pub async fn ping(port: u16) -> std::io::Result<TcpStream> {
    ping_on(TcpStream::connect(("127.0.0.1", port)).await?).await
}

pub async fn ping_on<S: AsyncRead + AsyncWrite + Unpin>(mut stream: S) -> std::io::Result<S> {
    let mut answer = [0; 7];
    stream.write_all(b"PING\r\n").await?;
    in_time("a pong", stream.read_exact(&mut answer)).await?;
    if &answer == b"+PONG\r\n" {
        Ok(stream)
    } else {
        Err(std::io::Error::other(answer.escape_ascii().to_string()))
    }
}

#[tokio::test]
async fn redis_works_forwarded_and_observed_and_no_connection_fails_for_a_dead_one() {
    let cluster = Cluster::shared().await;
    let mut redises = [Program::redis().await, Program::redis().await, Program::redis().await];
    // No check finds the dead ones out, so every connection is at risk.
    let _forwarder = cluster.forward(redises[0].port, "--check-interval 1h").await;
    let _observer = cluster.observe(redises[1].port, "--check-interval 1h").await;
    let _survivor = cluster.forward(redises[2].port, PING).await;
    let listener = cluster.listener("").await;
    let port = listener.port;

    assert_eq!(Process::run(&format!("redis-cli -p {port} echo hello")).await, "hello\n");
    let report =
        Process::run(&format!("redis-benchmark -p {port} -t set,get -n 3000 -c 60 -d 20000 --csv"))
            .await;
    assert!(report.contains(r#""SET""#) && report.contains(r#""GET""#), "{report}");
    for redis in &redises {
        let stats = Process::run(&format!("redis-cli -p {} info commandstats", redis.port)).await;
        assert!(stats.contains("cmdstat_set:") && stats.contains("cmdstat_get:"), "{stats}");
    }

    let churn = tokio::spawn(async move {
        loop {
            let _ = ping(port).await;
        }
    });
    let mut held = Vec::new();
    for redis in &mut redises[..2] {
        redis.signal(Signal::KILL);
        redis.exit().await;
        for _ in 0..100 {
            held.push(ping(port).await.unwrap());
        }
    }
    churn.abort();
}

#[tokio::test]
async fn a_frozen_program_is_withdrawn_and_even_an_idle_listener_does_not_fall_back_on_it() {
    let cluster = Cluster::shared().await;
    let redis = Program::redis().await;
    let observer = cluster.observe(redis.port, &format!("{PING} --check-timeout 500ms")).await;
    let listener = cluster.listener("--connect-timeout 2s").await;
    ping(listener.port).await.unwrap();

    redis.signal(Signal::STOP);
    observer.logs("withdrawn until it passes a check: no answer within 500ms").await;
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    cluster.reaches(redis.port, "down").await;
    ping(listener.port).await.unwrap_err();
    listener.logs(": no servers of").await;

    redis.signal(Signal::CONT);
    eventually("its return", async || ping(listener.port).await.is_ok()).await;
    Process::run(&format!("redis-cli -p {} config set requirepass secret", redis.port)).await;
    observer.logs("with the status -NOAUTH, lacks what the check expects").await;
}

#[tokio::test]
async fn a_password_that_redis_repeats_in_its_error_is_not_logged() {
    let cluster = Cluster::shared().await;
    let redis = Program::redis().await;
    for mode in ["--observe", "--port 0 --forward"] {
        let mut command = cluster.command("work-server", &format!("{mode} {}", redis.port));
        command.env("ZKLB_CHECK_SEND", r"AUHT sesame\r\n").env("ZKLB_CHECK_EXPECT", "+OK");
        let sidecar = Process::spawn(command.args(["--check-timeout", "500ms"]));
        sidecar.logs("its answer").await;
        assert!(!sidecar.stderr().contains("sesame"), "{}", sidecar.stderr());
    }
}

#[tokio::test]
async fn a_forwarded_program_keeps_its_streams_while_it_is_full_and_while_it_is_frozen() {
    let cluster = Cluster::shared().await;
    let redis = Program::redis().await;
    let forwarder = cluster.forward(redis.port, &format!("{PING} --check-timeout 2s")).await;
    let listener = cluster.listener("").await;
    let mut stream = ping(listener.port).await.unwrap();
    let mut answer = [0; 5];
    stream.write_all(b"CONFIG SET maxclients 1\r\n").await.unwrap();
    stream.read_exact(&mut answer).await.unwrap();
    forwarder.logs("is down").await;

    // Long enough for the listener to have checked twice.
    tokio::time::sleep(std::time::Duration::from_millis(2500)).await;
    stream.write_all(b"SELECT 0\r\n").await.unwrap();
    stream.read_exact(&mut answer).await.unwrap();
    redis.signal(Signal::STOP);
    eventually("an unanswered check", async || {
        cluster.reaches(forwarder.port, "down").await["down"]["cause"] == "no answer within 2s"
    })
    .await;
    tokio::time::sleep(std::time::Duration::from_millis(2500)).await;
    redis.signal(Signal::CONT);
    stream.write_all(b"SELECT 0\r\n").await.unwrap();
    stream.read_exact(&mut answer).await.unwrap();
}

#[tokio::test]
async fn mosquitto_delivers_through_a_forwarder() {
    let config = "listener PORT 127.0.0.1\nallow_anonymous true";
    let broker =
        Program::start(free_port().unwrap(), "/usr/sbin/mosquitto -c config", config).await;
    let cluster = Cluster::chrooted().await;
    let _forwarder = cluster.forward(broker.port, "").await;
    let listener = cluster.listener("").await;
    let to = format!("-h 127.0.0.1 -p {} -t news -q 2", listener.port);

    let subscriber = Process::spawn(Command::new("mosquitto_sub").args(to.split(' ')));
    Process::run(&format!("mosquitto_pub {to} -m first --retain")).await;
    subscriber.prints("first").await;
    Process::run(&format!("mosquitto_pub {to} -m second")).await;
    eventually_eq("the messages", "first\nsecond\n", async || subscriber.stdout()).await;
}

#[tokio::test]
async fn haproxy_reads_the_clients_address_from_the_proxy_protocol() {
    let config = r#"listen who
        mode http
        bind 127.0.0.1:PORT accept-proxy
        http-request return content-type text/plain lf-string "%ci:%cp to %fi:%fp""#;
    let haproxy = Program::start(free_port().unwrap(), "/usr/sbin/haproxy -f config", config).await;
    let cluster = Cluster::chrooted().await;
    let check = r"--check-send GET\x20/\x20HTTP/1.0\r\n\r\n --check-expect 200";
    let _forwarder = cluster.forward(haproxy.port, &format!("--proxy-protocol {check}")).await;
    let port = free_port().unwrap();
    let listener =
        Process::spawn(&mut cluster.command("client-runner", &format!("--listen [::]:{port}")));
    listener.logs("listening on").await;

    for (socket, from, to) in
        [(TcpSocket::new_v4(), "127.0.0.7", "127.0.0.8"), (TcpSocket::new_v6(), "::1", "::1")]
    {
        let socket = socket.unwrap();
        let address = |ip: &str, port| (ip.parse::<std::net::IpAddr>().unwrap(), port).into();
        socket.bind(address(from, 0)).unwrap();
        let mut stream = socket.connect(address(to, port)).await.unwrap();
        let mut answer = String::new();
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
        in_time("the answer", stream.read_to_string(&mut answer)).await.unwrap();
        let own = stream.local_addr().unwrap().port();
        assert!(answer.ends_with(&format!("\n{from}:{own} to {to}:{port}")), "{answer}");
    }
}
