//! The quick starts of the README and of each guide, with their commands read from the Markdown. The tests add only
//! `ZKLB_ZK`, the stock programs, and the files that the commands name.

use std::fs;

use zklb_testkit::stock::Clients;
use zklb_testkit::{Cluster, Host, Namespace, Pki, Process, Signal, eventually, eventually_eq};

use super::guide::Guide;

/// Where the stock programs' scripts are.
const TESTS: &str = env!("CARGO_MANIFEST_DIR");

/// Runs `test` with ZooKeeper, a host at 10.0.0.5 and a host at 10.0.0.6.
pub(super) async fn on_two_hosts(test: impl AsyncFnOnce(&Namespace, &Cluster, &Host, &Host)) {
    Namespace::run(async |network| {
        let (cluster, first, second) =
            tokio::join!(network.cluster(), network.host(5), network.host(6));
        test(network, &cluster, &first, &second).await;
    })
    .await;
}

/// Starts a server or a sidecar, and waits until it is listed.
pub(super) async fn register(host: &Host, command: &str) -> Process {
    let server = host.spawn(command);
    server.logs("registered as").await;
    server
}

pub(super) async fn listen(host: &Host, command: &str) -> Process {
    let listener = host.spawn(command);
    listener.logs("listening on").await;
    listener
}

async fn stop(mut process: Process) {
    process.signal(Signal::TERM);
    assert!(process.exit().await.success());
}

/// Starts one of the Python servers, which listen on loopback.
async fn python_server(host: &Host, protocol: &str, port: u16) -> Process {
    let server = host.spawn(&format!("/usr/bin/python3 {TESTS}/{protocol}/server.py {port}"));
    host.listens(port).await;
    server
}

/// Starts a Redis that admits other hosts, as the guides ask, and that has its host's address under the key `host`.
async fn open_redis(host: &Host) -> Process {
    let redis = host.redis(6379, "--protected-mode no").await;
    host.run(&format!("redis-cli set host {}", host.ip)).await;
    redis
}

/// Starts HAProxy with `config`, after the defaults that any of its files needs, and waits until it is at `port`.
async fn haproxy(host: &Host, config: &str, port: u16) -> Process {
    let defaults = "defaults\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n";
    fs::write(host.folder().join("haproxy.cfg"), format!("{defaults}{config}")).unwrap();
    let haproxy = host.spawn("haproxy -f haproxy.cfg");
    host.listens(port).await;
    haproxy
}

/// Checks that grpcio's channels on `host` get answers from the program at port 50051, through port 7000.
async fn calls_succeed(host: &Host, ca: &[&str]) {
    let python = format!(r#"exec /usr/bin/python3 {TESTS}/grpc/client.py "$0" "$@""#);
    let mut clients = Clients::start(host.shell(&python), 7000, 2, ca);
    clients.level(&[50051]).await;
    clients.finish_unharmed().await;
}

/// Checks that the client of Python's websockets on `host` is greeted by the program at port 9000.
async fn is_greeted(host: &Host, variables: &str, url: &str) {
    let client = host.spawn(&format!("{variables} /usr/bin/python3 -u -m websockets {url}"));
    client.prints("Connected to").await;
    // The client ends a line only when it shows the next one.
    client.prints("< 9000").await;
}

#[tokio::test]
async fn grpc_through_a_listener_and_observers() {
    on_two_hosts(async |_, _, server, client| {
        let _program =
            server.spawn(&format!("BIND=0.0.0.0 /usr/bin/python3 {TESTS}/grpc/server.py 50051"));
        server.listens(50051).await;
        for guide in ["README.md", "docs/guides/grpc.md"].map(Guide::open) {
            let observer = register(server, &guide.command("--observe")).await;
            let listener = listen(client, &guide.command("client-runner --service api")).await;
            calls_succeed(client, &[]).await;
            stop(listener).await;
            stop(observer).await;
        }
    })
    .await;
}

#[tokio::test]
async fn grpc_through_a_listener_and_forwarders() {
    on_two_hosts(async |_, _, server, client| {
        let _program = python_server(server, "grpc", 50051).await;
        let guide = Guide::open("docs/guides/grpc.md");
        let (forwarder, listener) = guide.block("sh", "--allow").split_once('\n').unwrap();
        let _forwarder = register(server, forwarder).await;
        let _listener = listen(client, listener.trim()).await;
        calls_succeed(client, &[]).await;
    })
    .await;
}

#[tokio::test]
async fn grpc_websocket_and_mqtt_with_nothing_of_zklb_at_the_clients() {
    on_two_hosts(async |_, _, server, client| {
        let pki = Pki::default();
        let ca = pki.path("ca.crt").display().to_string();
        let identity = pki.read("server.crt") + &pki.read("server.key");
        fs::write(server.folder().join("server.pem"), identity).unwrap();
        let _programs = tokio::join!(
            python_server(server, "grpc", 50051),
            python_server(server, "websocket", 9000),
            server.mosquitto(1884)
        );

        let forwarder =
            register(server, &Guide::open("docs/guides/grpc.md").command("--plain")).await;
        let backend =
            Guide::open("docs/guides/existing-balancer.md").block("text", "backend api").to_owned();
        let config = format!("frontend api\n bind 127.0.0.1:7000\n default_backend api\n{backend}");
        let balancer = haproxy(client, &config, 7000).await;
        calls_succeed(client, &[&ca]).await;
        drop(balancer);
        stop(forwarder).await;

        let _forwarder =
            register(server, &Guide::open("docs/guides/websocket.md").command("--plain")).await;
        let _balancer = haproxy(client, &config, 7000).await;
        is_greeted(client, &format!("SSL_CERT_FILE={ca}"), "wss://127.0.0.1:7000/").await;

        let _forwarder =
            register(server, &Guide::open("docs/guides/mqtt.md").command("--plain")).await;
        client.run("mosquitto_pub -h 10.0.0.5 -t greeting -m hello -q 1 --retain").await;
        assert_eq!(client.run("mosquitto_sub -h 10.0.0.5 -t greeting -C 1").await, "hello\n");
    })
    .await;
}

#[tokio::test]
async fn redis_through_a_listener_and_behind_haproxy() {
    on_two_hosts(async |network, cluster, first, second| {
        let _programs = tokio::join!(open_redis(first), open_redis(second));
        let guide = Guide::open("docs/guides/plain-tcp.md");
        let observer = register(first, &guide.command("--observe")).await;
        let _listener = listen(second, &guide.command("client-runner --service redis")).await;
        assert_eq!(second.run(&guide.command("redis-cli")).await, "PONG\n");
        assert_eq!(second.run("redis-cli -p 7000 get host").await, "10.0.0.5\n");
        stop(observer).await;

        let guide = Guide::open("docs/guides/existing-balancer.md");
        let command = guide.command("--agent-check");
        let _observers = tokio::join!(register(first, &command), register(second, &command));
        let front = network.host(7).await;
        let _haproxy = haproxy(&front, guide.block("text", "agent-port"), 6379).await;
        let four_hosts = async || front.run("for _ in 1 2 3 4; do redis-cli get host; done").await;
        eventually("the first server", async || four_hosts().await.contains("10.0.0.5")).await;
        cluster.zklb("drain --force --service redis 10.0.0.5:6379").await.unwrap();
        eventually_eq("the servers after a drain", "10.0.0.6\n".repeat(4), four_hosts).await;
    })
    .await;
}

/// The walk-through is for one machine, so its programs serve only the listener beside them.
#[tokio::test]
async fn the_walk_through_of_plain_tcp() {
    on_two_hosts(async |_, cluster, host, _| {
        let guide = Guide::open("docs/guides/plain-tcp.md");
        let lines = guide.block("sh", "for port in").lines();
        let commands = lines.filter(|line| !line.starts_with("zklb zookeeper"));
        let script = Vec::from_iter(commands.chain(["wait"])).join("\n");
        let _walk_through = Process::spawn(&mut host.shell(&script));
        cluster.has_children("/services/redis", 2).await;
        host.listens(7000).await;
        assert_eq!(host.run(&guide.command("redis-cli -p 7000 ping")).await, "PONG\n");

        host.run(&guide.command("shutdown")).await;
        assert_eq!(host.run(&guide.command("config get port")).await, "port\n6380\n");
    })
    .await;
}

#[tokio::test]
async fn the_agents_files_of_the_guide_and_of_systemd() {
    on_two_hosts(async |network, cluster, first, second| {
        network.set_hosts("10.0.0.1 zk1 zk2 zk3");
        // The files name these folders, which only this test's mount namespace sees anew.
        first
            .run("mount -t tmpfs none /run; mount -t tmpfs none /var/cache; mkdir /run/zklb")
            .await;
        let guide = Guide::open("docs/guides/agent.md");
        fs::write(first.folder().join("agent.toml"), guide.block("toml", "[[server]]")).unwrap();
        let packaged = Guide::open("systemd/agent.toml").text.replace("127.0.0.1:2181", Host::ZK);
        fs::write(second.folder().join("agent.toml"), packaged).unwrap();
        let _programs = tokio::join!(open_redis(first), python_server(first, "websocket", 9000));

        let check = guide.command("--check");
        let mut agents = Vec::new();
        for host in [first, second] {
            host.run(&check).await;
            agents.push(listen(host, &check.replace("--check", "")).await);
        }
        // The second host's Redis is listed too, as down.
        cluster.has_children("/services/redis", 2).await;
        assert_eq!(second.run("redis-cli -p 7000 get host").await, "10.0.0.5\n");
        let _listener = listen(second, "client-runner --service chat --listen 7001").await;
        is_greeted(second, "", "ws://127.0.0.1:7001/").await;

        let _redis = open_redis(second).await;
        first.run(&format!("{} >log 2>&1", guide.command("--detach"))).await;
        assert!(agents[0].exit().await.success());
        let host = async || first.run("redis-cli -p 7000 get host").await;
        first.run("zklb drain --force --service redis 10.0.0.5:6379").await;
        eventually_eq("the other host's Redis", "10.0.0.6\n", host).await;
    })
    .await;
}

#[tokio::test]
async fn a_key_moves_to_the_other_host() {
    on_two_hosts(async |_, _cluster, first, second| {
        let serve = format!("rooms --serve --data {}", first.folder().display());
        let mut owner = first.spawn(&serve);
        eventually("its record", async || first.run("zklb status").await.contains("10.0.0.5:"))
            .await;
        let status = first.run("zklb status").await;
        let (service, _) = status.split_once(':').unwrap();
        let guide = Guide::open("docs/guides/keys.md");
        let command = |text| guide.command(text).replace("rooms", service);
        let console = second.spawn(&command("client-runner"));
        console.logs("connected to 10.0.0.5:").await;
        let _next = second.spawn(&serve);
        let is_listed =
            async || second.run(&command("zklb status")).await.contains("1 key on 2 servers");
        eventually("the second server", is_listed).await;

        owner.signal(Signal::TERM);
        assert!(owner.exit().await.success());
        console.logs("moved to 10.0.0.6:").await;
        assert!(first.run(&command("--owner-of")).await.starts_with("10.0.0.6:"));
    })
    .await;
}

#[tokio::test]
async fn sessions_with_and_without_tls_and_active_standby() {
    on_two_hosts(async |_, cluster, first, second| {
        let sessions = Guide::open("docs/guides/sessions.md");
        let server = register(first, &sessions.command("work-server --port 18080")).await;
        let runner = second.spawn(&sessions.command("client-runner --sessions"));
        let counts = async || {
            let mut published = cluster.records().await.into_iter();
            published.all(|(record, _)| record["zklb"]["connections"].as_u64() >= Some(45))
        };
        eventually("the sessions", counts).await;
        let joined = register(second, &sessions.command("work-server --port 18081")).await;
        eventually("half of the sessions", counts).await;
        drop(runner);
        tokio::join!(stop(server), stop(joined));

        let security = Guide::open("docs/operating/security.md");
        let (certificates, _) =
            security.block("sh", "openssl req").split_once("work-server").unwrap();
        first
            .run(&format!("{certificates}\ncp ca.crt client.* {}", second.folder().display()))
            .await;
        let server = register(first, &security.command("work-server --tls-cert")).await;
        assert_eq!(second.run(&security.command("client-runner --tls-ca")).await, "hello\n");
        stop(server).await;

        let election = Guide::open("docs/guides/election.md");
        let leader = register(first, &election.command("--ha --port 18080")).await;
        let standby = listen(second, &election.command("--ha --port 18081")).await;
        assert_eq!(second.run("echo hello | client-runner").await, "hello\n");
        assert!(!standby.stderr().contains("registered as"));
        stop(leader).await;
        assert_eq!(first.run("echo hello | client-runner").await, "hello\n");
    })
    .await;
}

#[tokio::test]
async fn the_examples_of_streams_and_sessions() {
    on_two_hosts(async |_, _, first, second| {
        let streams = Guide::open("docs/guides/rust-servers.md");
        let _server = first.spawn(&streams.command("axum-server"));
        let client = second.spawn(&streams.command("tonic-client"));
        client.prints("=60\n").await;
        let _joined = second.spawn(&streams.command("axum-server"));
        eventually("channels on both hosts", async || {
            let output = client.stdout();
            let servers = output.lines().last().unwrap().split(' ');
            let counts = servers.map(|it| it.rsplit('=').next().unwrap().parse::<u32>().unwrap());
            counts.filter(|count| *count >= 25).count() == 2
        })
        .await;

        let sessions = Guide::open("docs/guides/sessions.md");
        let _server = first.spawn(&sessions.command("trace -- serve"));
        second.run(&sessions.command("trace -- ask")).await;
    })
    .await;
}

#[tokio::test]
async fn a_lock_and_an_election_run_one_command_at_a_time() {
    on_two_hosts(async |_, cluster, first, second| {
        for (page, script, path) in [
            ("docs/guides/locks.md", "./backup.sh", "/locks/backup"),
            ("docs/guides/election.md", "./scheduler", "/elections/scheduler"),
        ] {
            let guide = Guide::open(page);
            for host in [first, second] {
                fs::write(host.folder().join(script), "#!/bin/sh\nhostname\ncat\n").unwrap();
                host.run(&format!("chmod +x {script}")).await;
            }
            let mut holder = first.spawn(&guide.command(script));
            holder.prints("host-5").await;
            let mut waiter = second.spawn(&guide.command(script));
            cluster.has_children(path, 2).await;
            assert_eq!(waiter.stdout(), "");

            assert!(holder.exit().await.success());
            waiter.prints("host-6").await;
            assert!(waiter.exit().await.success());
        }
    })
    .await;
}
