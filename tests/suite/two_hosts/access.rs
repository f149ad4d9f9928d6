//! Who can get in through a forwarder, and as whom.

use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use zklb_testkit::{Host, Namespace, Process, eventually, in_time};

/// Runs `line`, which must refuse to start. Returns its reason.
async fn refusal(host: &Host, line: &str) -> String {
    let mut process = host.spawn(line);
    eventually("a refusal or a start", async || {
        !process.is_running() || process.stderr().contains("listening on")
    })
    .await;
    assert!(!process.is_running() && !process.exit().await.success(), "{line}");
    process.stderr()
}

async fn listener(host: &Host, flags: &str) -> Process {
    let listener = host.spawn(&format!("client-runner --listen 7000 --connect-timeout 2s {flags}"));
    listener.logs("listening on").await;
    listener
}

#[tokio::test]
async fn a_forwarder_lets_no_other_host_in_as_localhost_until_it_is_told_which() {
    Namespace::run(async |network| {
        let _cluster = network.cluster().await;
        let (database, application, stranger) =
            tokio::join!(network.host(5), network.host(6), network.host(7));
        let _postgres = database.postgres(5432).await;
        let forward = "work-server --forward 127.0.0.1:5432";
        for flags in ["", "--plain", "--advertise 10.0.0.5"] {
            let reason = refusal(&database, &format!("{forward} {flags}")).await;
            let tells_all = ["--allow", "--tls-ca", "--bind"].iter().all(|it| reason.contains(it));
            assert!(tells_all && reason.contains("as if from this machine"), "{reason}");
        }
        database.run("printf '[[server]]\\nforward = 5432' >agent.toml").await;
        let reason = refusal(&database, "zklb agent --config agent.toml --check").await;
        assert!(reason.contains("--allow"), "{reason}");

        let forwarder = database.spawn(&format!("{forward} --allow 10.0.0.6 --access-log -"));
        forwarder.logs("registered as").await;
        let _listeners = tokio::join!(listener(&application, ""), listener(&stranger, ""));
        let query = "psql -h 127.0.0.1 -p 7000 -U postgres -Atc 'select current_user'";
        assert_eq!(application.run(query).await, "postgres\n");
        stranger.try_run(query).await.unwrap_err();
        forwarder.logs("not in the allowed networks").await;
        forwarder.prints("refused_denied").await;
    })
    .await;
}

#[tokio::test]
async fn a_listener_off_loopback_admits_its_own_host_and_those_that_the_agents_file_allows() {
    Namespace::run(async |network| {
        let _cluster = network.cluster().await;
        let (host, friend, stranger) =
            tokio::join!(network.host(5), network.host(6), network.host(7));
        let _redis = host.redis(6379, "").await;
        let file =
            "allow = ['10.0.0.6']\n[[listener]]\nlisten = ':7000'\n[[server]]\nobserve = 6379";
        std::fs::write(host.folder().join("agent.toml"), file).unwrap();
        let agent = host.spawn("zklb agent --config agent.toml");
        agent.logs("allow does not guard 127.0.0.1:6379").await;
        agent.logs("registered as").await;

        assert_eq!(host.run("redis-cli -p 7000 ping").await, "PONG\n");
        let ping = "redis-cli -h 10.0.0.5 -p 7000 ping";
        assert_eq!(friend.run(ping).await, "PONG\n");
        stranger.try_run(ping).await.unwrap_err();
        agent.logs("it is not in the allowed networks").await;
    })
    .await;
}

#[tokio::test]
async fn a_successor_that_refuses_its_flags_leaves_the_old_forwarder_serving() {
    Namespace::run(async |network| {
        let _cluster = network.cluster().await;
        let (server, client) = tokio::join!(network.host(5), network.host(6));
        let _redis = server.redis(6379, "").await;
        let forward = "work-server --forward 6379 --control zklb.sock";
        let mut old = server.spawn(&format!("{forward} --allow 10.0.0.0/24"));
        old.logs("registered as").await;
        let _listener = listener(&client, "").await;
        let mut waiting = client.spawn("redis-cli -p 7000 blpop jobs 0");
        let is_blocked = async || server.run("redis-cli info").await.contains("blocked_clients:1");
        eventually("an open stream", is_blocked).await;

        assert!(refusal(&server, forward).await.contains("--allow"));
        assert_eq!(client.run("redis-cli -p 7000 lpush jobs first").await, "1\n");
        assert!(waiting.exit().await.success() && old.is_running());
        assert_eq!(waiting.stdout(), "jobs\nfirst\n");
    })
    .await;
}

#[tokio::test]
async fn a_server_that_starts_before_its_route_listens_only_where_the_route_then_ends() {
    Namespace::run(async |network| {
        let _cluster = network.cluster().await;
        let (server, client) = tokio::join!(network.disconnected_host(5), network.host(6));
        let _redis = server.redis(6379, "").await;
        let forward = "work-server --service redis --forward 6379";
        let guarded = server.spawn(&format!("{forward} --port 18080 --allow 10.0.0.0/24"));
        let framed = server.spawn("work-server --port 18081");
        let unguarded = server.spawn(&format!("{forward} --port 18082"));
        for (process, port) in [(&guarded, 18080), (&framed, 18081), (&unguarded, 18082)] {
            process.logs("no route to ZooKeeper").await;
            assert_eq!(server.listening_on(port).await, [format!("127.0.0.1:{port}")]);
        }

        server.connect().await;
        for (process, port) in [(&guarded, 18080), (&framed, 18081)] {
            process.logs("registered as").await;
            assert_eq!(server.listening_on(port).await, [format!("10.0.0.5:{port}")]);
        }
        unguarded.logs("say who may connect").await;
        assert_eq!(server.listening_on(18082).await, ["127.0.0.1:18082"]);
        let _listener = listener(&client, "--service redis").await;
        assert_eq!(client.run("redis-cli -p 7000 ping").await, "PONG\n");
    })
    .await;
}

/// The source and the destination in the next PROXY header that `program` gets.
async fn named_ips(program: &TcpListener) -> [[u8; 4]; 2] {
    let (mut connection, _) = in_time("a connection", program.accept()).await.unwrap();
    let mut header = [0; 28];
    in_time("a header", connection.read_exact(&mut header)).await.unwrap();
    [&header[16..20], &header[20..24]].map(|ip| ip.try_into().unwrap())
}

#[tokio::test]
async fn a_client_on_another_hosts_loopback_is_named_by_that_hosts_address() {
    Namespace::run(async |network| {
        let _cluster = network.cluster().await;
        let (server, client) = tokio::join!(network.host(5), network.host(6));
        let program = TcpListener::bind("10.0.0.1:9000").await.unwrap();
        let forward = "work-server --forward 10.0.0.1:9000 --proxy-protocol --bind 10.0.0.5";
        let connect = "exec 3<>/dev/tcp/127.0.0.1/7000; echo hello >&3";

        let forwarder = server.spawn(&format!("{forward} --access-log -"));
        forwarder.logs("registered as").await;
        let by_hello = listener(&client, "").await;
        client.run(connect).await;
        assert_eq!(named_ips(&program).await, [[10, 0, 0, 6], [10, 0, 0, 5]]);
        forwarder.prints(r#""client":"10.0.0.6:"#).await;
        drop(by_hello);

        let plain = server.spawn(&format!("{forward} --port 18081 --plain --accept-proxy"));
        plain.logs("registered as").await;
        let claim = r"printf 'PROXY TCP4 127.0.0.1 127.0.0.1 1 2\r\n' >/dev/tcp/10.0.0.5/18081";
        client.run(claim).await;
        assert_eq!(named_ips(&program).await, [[10, 0, 0, 6], [10, 0, 0, 5]]);

        let _direct = listener(&client, "--servers 10.0.0.1:9000 --proxy-protocol").await;
        client.run(connect).await;
        assert_eq!(named_ips(&program).await, [[10, 0, 0, 6], [10, 0, 0, 1]]);
    })
    .await;
}
