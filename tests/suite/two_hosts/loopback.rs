//! A loopback address is used only on its own host.

use serde_json::{Value, json};
use zklb_testkit::{Cluster, Host, Namespace, Process, Signal, eventually};

async fn observe(host: &Host, flags: &str) -> Process {
    let observer = host.spawn(&format!("work-server --service redis --observe {flags}"));
    observer.logs("registered as").await;
    observer
}

async fn listen(host: &Host, flags: &str) -> Process {
    let listener =
        host.spawn(&format!("client-runner --service redis --connect-timeout 1s {flags}"));
    listener.logs("connected to ZooKeeper").await;
    listener
}

/// Whether a write through the listener at `port` of `host` has reached any Redis.
async fn writes(host: &Host, port: u16) -> bool {
    host.try_run(&format!("redis-cli -p {port} set key value")).await.is_ok_and(|it| it == "OK\n")
}

/// The servers as `zklb status` shows them.
async fn servers(cluster: &Cluster) -> Vec<Value> {
    let status: Value = cluster.zklb("status --json").await.unwrap().parse().unwrap();
    status["servers"].as_array().unwrap().clone()
}

#[tokio::test]
async fn a_program_on_loopback_serves_its_own_host_and_both_ends_say_why_not_another() {
    Namespace::run(async |network| {
        let _cluster = network.cluster().await;
        let (server, client) = tokio::join!(network.host(5), network.host(6));
        let _programs = tokio::join!(server.redis(6379, ""), client.redis(6379, ""));
        let observer = observe(&server, "127.0.0.1:6379").await;
        let (_near, far) =
            tokio::join!(listen(&server, "--listen 7000"), listen(&client, "--listen 7000"));

        assert!(!writes(&client, 7000).await);
        assert!(writes(&server, 7000).await);
        assert_eq!(client.run("redis-cli dbsize").await, "0\n");
        far.logs(
            "127.0.0.1:6379 is on the loopback of another host, 10.0.0.5; have that server listen",
        )
        .await;
        observer.logs("only listeners on this host will use 127.0.0.1:6379").await;

        // Another host's loopback address is not a listener's own either, though it reads the same.
        let _program = server.redis(6380, "").await;
        let _observer = observe(&server, "127.0.0.1:6380").await;
        let same_port = listen(&client, "--listen 6380").await;
        assert!(!writes(&client, 6380).await);
        assert!(!same_port.stderr().contains("go round for ever"));
    })
    .await;
}

#[tokio::test]
async fn one_loopback_address_on_two_hosts_is_two_servers_and_a_kept_drain_holds_only_one() {
    Namespace::run(async |network| {
        let mut cluster = network.cluster().await;
        cluster.name = "redis".into();
        let (first, second) = tokio::join!(network.host(5), network.host(6));
        let _programs = tokio::join!(first.redis(6379, ""), second.redis(6379, ""));
        let mut drained = observe(&first, "127.0.0.1:6379").await;
        let id = servers(&cluster).await[0]["id"].as_str().unwrap().to_owned();
        cluster.zklb(&format!("drain {id} --keep --force")).await.unwrap();
        drained.signal(Signal::TERM);
        drained.exit().await;

        let _observers =
            tokio::join!(observe(&first, "127.0.0.1:6379"), observe(&second, "127.0.0.1:6379"));
        let _listeners =
            tokio::join!(listen(&first, "--listen 7000"), listen(&second, "--listen 7000"));
        assert!(writes(&second, 7000).await);
        assert!(!writes(&first, 7000).await);
        let listed = servers(&cluster).await;
        assert_eq!(listed.len(), 2);

        let undrain = async |host: &str| {
            let server = listed.iter().find(|it| it["loopback_host"] == host).unwrap();
            cluster.zklb(&format!("undrain {}", server["id"].as_str().unwrap())).await.unwrap()
        };
        assert_eq!(undrain("10.0.0.6").await, "127.0.0.1:6379 was not draining\n");
        undrain("10.0.0.5").await;
        eventually("the undrained server", async || writes(&first, 7000).await).await;
    })
    .await;
}

#[tokio::test]
async fn a_loopback_record_that_names_no_host_is_tried_only_if_a_hello_can_prove_its_service() {
    Namespace::run(async |network| {
        let mut cluster = network.cluster().await;
        cluster.name = "redis".into();
        let host = network.host(5).await;
        let _redis = host.redis(6379, "").await;
        cluster.put_record("foreign", json!({"address": "localhost", "port": 6379})).await;
        let listener = listen(&host, "--listen 7000").await;
        assert!(!writes(&host, 7000).await);
        listener
            .logs("localhost:6379 is a loopback address, and its record does not say of which host")
            .await;

        // This forwarder's own record goes elsewhere, and one as the first release wrote it stands in.
        let flags = "--registry-path /elsewhere --forward 6379 --bind 127.0.0.1 --port 18080";
        let forwarder = host.spawn(&format!("work-server --service redis {flags}"));
        forwarder.logs("registered as").await;
        let zklb = json!({"protocol": "zklb-stream/1"});
        cluster
            .put_record("released", json!({"address": "127.0.0.1", "port": 18080, "zklb": zklb}))
            .await;
        eventually("the forwarder", async || writes(&host, 7000).await).await;
    })
    .await;
}

#[tokio::test]
async fn neither_a_framed_client_nor_a_scraper_is_sent_to_another_hosts_loopback() {
    Namespace::run(async |network| {
        let _cluster = network.cluster().await;
        let (first, second) = tokio::join!(network.host(5), network.host(6));
        let server = first.spawn("work-server --bind 127.0.0.1 --port 18080 --admin 9090");
        server.logs("registered as").await;
        assert!(first.run("zklb status --json").await.contains("127.0.0.1:9090"));
        assert!(!second.run("zklb status --json").await.contains("127.0.0.1:9090"));
        assert_eq!(first.run("echo hello | client-runner").await, "hello\n");
        let failure = second.try_run("echo hello | client-runner --connect-timeout 1s").await;
        assert!(failure.unwrap_err().contains("is on the loopback of another host, 10.0.0.5"));
    })
    .await;
}

#[tokio::test]
async fn an_observer_offers_a_program_only_while_it_answers_at_the_advertised_address() {
    Namespace::run(async |network| {
        let mut cluster = network.cluster().await;
        cluster.name = "redis".into();
        let (server, client) = tokio::join!(network.host(5), network.host(6));
        let _redis = server.redis(6379, "--bind 127.0.0.1").await;
        let observe = |flags: &str| {
            server.spawn(&format!(
                "work-server --service redis --check-interval 100ms --observe {flags}"
            ))
        };
        for flags in ["0.0.0.0:6379", "127.0.0.1:6379 --advertise 10.0.0.5"] {
            observe(flags).logs("10.0.0.5:6379 is down").await;
        }

        // In protected mode Redis accepts other hosts, and answers each with an error.
        server.run("redis-cli config set bind '127.0.0.1 10.0.0.5'").await;
        let observer = observe(r"0.0.0.0:6379 --check-send 'PING\r\n' --check-expect +PONG");
        observer.logs("10.0.0.5:6379 is down").await;
        cluster.reaches(6379, "down").await;
        assert!(cluster.records().await.iter().all(|(record, _)| record["enabled"] == false));

        server.run("redis-cli config set protected-mode no").await;
        cluster.reaches(6379, "up").await;
        let _listener = listen(&client, "--listen 7000").await;
        assert!(writes(&client, 7000).await);
    })
    .await;
}

/// A listener dials an IP address in its event loop and a name on its runtime, so both are tried.
#[tokio::test]
async fn a_listener_does_not_pass_its_loopback_clients_off_as_those_of_a_programs_host() {
    Namespace::run(async |network| {
        let (server, client) = tokio::join!(network.host(5), network.host(6));
        network.set_hosts("10.0.0.5 web.test");
        let config = "frontend web
            mode http
            timeout client 5s
            bind :8080 accept-proxy
            http-request return content-type text/plain lf-string %[src]\n";
        std::fs::write(server.folder().join("config"), config).unwrap();
        let _haproxy = server.spawn("haproxy -f config");
        server.listens(8080).await;
        for target in ["10.0.0.5", "web.test"] {
            let flags = format!("--listen 7000 --proxy-protocol --servers {target}:8080");
            let listener = client.spawn(&format!("client-runner {flags}"));
            listener.logs("listening on").await;
            let get =
                r"exec 3<>/dev/tcp/127.0.0.1/7000; printf 'GET / HTTP/1.0\r\n\r\n' >&3; cat <&3";
            assert_eq!(client.run(get).await.lines().last(), Some("10.0.0.6"), "{target}");
        }
    })
    .await;
}
