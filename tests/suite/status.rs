//! `zklb status`.

use serde_json::{Value, json};
use zklb_localzk::free_port;
use zklb_registry::Address;
use zklb_testkit::{Cluster, Greeter, Process, Signal, eventually_eq, http};
use zklb_zk::{Acl, CreateMode, Permission};

async fn status(cluster: &Cluster, flags: &str) -> (Option<i32>, String) {
    let mut command = cluster.command("zklb", &format!("status {flags}"));
    let mut status = Process::spawn(command.env_remove("ZKLB_SERVICE"));
    (status.exit().await.code(), status.stdout())
}

#[tokio::test]
async fn it_shows_every_service_as_text_and_one_as_json() {
    let cluster = Cluster::chrooted().await;
    assert!(status(&cluster, "").await.1.starts_with("no server has registered"));
    let nothing: Value = status(&cluster, "--json").await.1.parse().unwrap();
    assert_eq!((&nothing["service"], &nothing["servers"]), (&json!("work"), &json!([])));

    let servers = [cluster.server("--weight 2 --zone eu --max-connections 50").await];
    let _holder = cluster.runner(7, "--rate 0");
    cluster.settles(&servers, 7).await;
    let leader = cluster.server("--service pair --ha").await;
    let standby = cluster.server_on(free_port().unwrap(), "--service pair --ha").await;
    cluster.has_children("/zklb/pair/leader", 2).await;

    let address = servers[0].address();
    let id = &cluster.children(&cluster.folder()).await[0];
    let (code, text) = status(&cluster, "").await;
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(code, Some(0));
    for expected in [
        format!("{}: 7 sessions on 1 server", cluster.name),
        format!("{address} {} 7 <1 KiB/s {} 50 2 eu up", &id[..8], "█".repeat(10)),
        format!("up, leader leader: {} standing by: {}", leader.address(), standby.address()),
    ] {
        assert!(text.contains(&expected), "{expected} is not in {text}");
    }

    let one = status(&cluster, &format!("--json --service {}", cluster.name)).await.1;
    let server = json!({
        "id": id, "address": "127.0.0.1", "port": address.port(), "endpoint": address.to_string(),
        "connections": 7, "max_connections": 50, "weight": 2, "ramp": 100, "zone": "eu", "state": "up",
        "protocol": "zklb/1", "tls": false, "traffic": 0, "name": address.to_string(),
    });
    assert_eq!(
        one.parse::<Value>().unwrap(),
        json!({ "service": cluster.name, "servers": [server], "leader": null, "standbys": [], "error": null })
    );
    assert_eq!(status(&cluster, "--json --all").await.1.lines().count(), 2);
}

#[tokio::test]
async fn it_shows_listeners_traffic_and_the_admin_ports_that_others_can_reach() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let _observer = cluster.observe(program.port, "--admin 0").await;
    let _near = cluster.server("--admin 0").await;
    let far = cluster.server("--admin 0 --bind 127.0.0.1 --advertise app-1.invalid").await;
    let zklb = json!({ "protocol": "zklb/1", "connections": 3, "revision": 1, "traffic": 3 << 20 });
    cluster.put_record("busy", json!({ "address": "busy.invalid", "port": 1, "zklb": zklb })).await;
    let listener = cluster.listener("--admin 0").await;
    let folder = format!("/zklb/{}/listeners", cluster.name);
    // Those of the first release are empty.
    let zk = cluster.observer().await;
    cluster.has_children(&folder, 1).await;
    for name in ["old", "older"] {
        zk.create(&format!("{folder}/{name}"), b"", CreateMode::Ephemeral).await.unwrap();
    }

    let json: Value = cluster.zklb("status --json").await.unwrap().parse().unwrap();
    let [old, _, new] = &json["listeners"].as_array().unwrap()[..] else { panic!("{json}") };
    let host = zklb_net::sys::host_name();
    let version = env!("CARGO_PKG_VERSION");
    let listen = format!("127.0.0.1:{}", listener.port);
    assert_eq!(*old, json!({ "host": null, "version": null, "listen": null, "admin": null }));
    assert_eq!([&new["host"], &new["version"], &new["listen"]], [&host, version, &listen]);
    let [first, second, on_loopback, busy] = &json["servers"].as_array().unwrap()[..] else {
        panic!("{json}")
    };
    assert_eq!((&on_loopback["port"], on_loopback.get("admin")), (&json!(far.port), None));
    assert_eq!(busy["traffic"], 3 << 20);
    for process in [first, second, new] {
        let admin: Address = process["admin"].as_str().unwrap().parse().unwrap();
        assert_eq!(admin.host().as_str(), "127.0.0.1");
        assert_eq!(http::get(admin.port(), "/healthz").await.0, 200);
    }

    let text = cluster.zklb("status").await.unwrap();
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "busy.invalid:1 busy 3 3.00 MiB/s".into(),
        format!("VERSION unknown (2) unknown unknown {host} {listen} {version}"),
    ] {
        assert!(text.contains(&expected), "{expected} is not in {text}");
    }
}

#[tokio::test]
async fn text_from_zookeeper_cannot_steer_the_terminal_and_a_closed_service_hides_no_other() {
    let cluster = Cluster::start(1).await;
    let zone = "\x1b[2J\t\n\u{9b}\u{202e}";
    cluster
        .put_record("odd", json!({ "address": "db", "port": 1, "zklb": { "zone": zone } }))
        .await;
    let listeners = format!("/zklb/{}/listeners", cluster.name);
    cluster
        .put_record_in(&listeners, "odd", json!({ "host": zone, "version": zone, "listen": zone }))
        .await;
    for flags in ["", "--json --all"] {
        let (_, text) = status(&cluster, flags).await;
        assert!(
            text.contains("db:1") && !text.contains(['\x1b', '\t', '\u{9b}', '\u{202e}']),
            "{text}"
        );
    }
    let listed: Value = status(&cluster, "--json --all").await.1.parse().unwrap();
    assert_eq!(listed["servers"][0]["zone"], zone);

    let closed = [Acl::new(Permission::ALL, "digest", "somebody:else")];
    let zk = cluster.observer().await;
    zk.mkdir("/services/closed").await.unwrap();
    zk.set_acl("/services/closed", &closed).await.unwrap();
    let (code, text) = status(&cluster, "").await;
    assert!(code == Some(1) && text.contains("db:1") && text.contains("refuses /services/closed"));
}

#[tokio::test]
async fn a_watch_follows_a_kill_and_sits_out_an_outage() {
    let mut cluster = Cluster::start(1).await;
    cluster.session_timeout = "1s";
    let mut servers = cluster.servers(2).await;
    let mut watch = Process::spawn(&mut cluster.command("zklb", "status --watch --json"));
    let listed = async || {
        let last: Value = watch.stdout().lines().last()?.parse().unwrap();
        Some(last["servers"].as_array().unwrap().len())
    };
    eventually_eq("the servers", Some(2), listed).await;
    servers.pop();
    eventually_eq("the servers", Some(1), listed).await;

    cluster.ensemble.nodes_mut()[0].kill();
    watch.logs("no ZooKeeper answers").await;
    assert_eq!(status(&cluster, "").await, (Some(1), String::new()));
    cluster.ensemble.revive().await.unwrap();
    let newcomer = cluster.server("").await;
    watch.prints(&newcomer.address().to_string()).await;

    watch.signal(Signal::INT);
    assert!(watch.exit().await.success());
}
