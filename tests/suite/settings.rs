//! `zklb config`, and the servers and clients that follow it.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::timeout;
use zklb_client::{Client, Event, Loss};
use zklb_localzk::free_port;
use zklb_testkit::{Cluster, Process, Signal, eventually, eventually_eq, in_time};

async fn published(cluster: &Cluster, weight: u32, cap: u32) {
    let both = async || {
        let record = cluster.records().await.pop()?.0;
        Some(json!([record["zklb"]["weight"], record["zklb"]["max_connections"]]))
    };
    eventually_eq("the weight and the cap", Some(json!([weight, cap])), both).await;
}

#[tokio::test]
async fn a_servers_setting_overrules_the_services_and_that_overrules_the_flag() {
    let cluster = Cluster::shared().await;
    let port = free_port().unwrap();
    let own = format!("--server 127.0.0.1:{port}");
    cluster.zklb(&format!("config set weight=3 max_connections 10 {own}")).await.unwrap();
    cluster.zklb("config set max-connections 20").await.unwrap();
    let server = cluster.server_on(port, "--weight 2 --max-connections 30").await;
    server.logs("registered as").await;
    let (first, stat) = cluster.records().await.remove(0);
    assert_eq!((&first["zklb"]["max_connections"], stat.version), (&json!(10), 0));
    assert_eq!(cluster.zklb(&format!("config get max-connections {own}")).await.unwrap(), "10\n");
    assert_eq!(
        cluster.zklb("config get").await.unwrap(),
        format!("version 2:\n  max-connections=20\n  max-connections=10 {own}\n  weight=3 {own}\n")
    );

    cluster.zklb(&format!("config unset max-connections {own}")).await.unwrap();
    published(&cluster, 3, 20).await;
    assert_eq!(cluster.zklb(&format!("config get max-connections {own}")).await.unwrap(), "20\n");
    cluster.zklb("config reset").await.unwrap();
    published(&cluster, 2, 30).await;
    assert!(cluster.zklb("config get max-connections").await.unwrap_err().contains("is not set"));
}

#[tokio::test]
async fn concurrent_edits_lose_nothing_and_a_watch_ends_on_the_last() {
    let cluster = Cluster::shared().await;
    let mut watch = Process::spawn(&mut cluster.command("zklb", "config watch --json"));
    watch.prints(r#"{"settings":{},"version":0}"#).await;
    let set = async |n| {
        cluster.zklb(&format!("config set weight {n} --server 127.0.0.1:{n}")).await.unwrap()
    };
    join_all((1..=20).map(set)).await;
    // To set what is set already is no write.
    set(1).await;

    let servers: Value =
        (1..=20).map(|n| (format!("127.0.0.1:{n}"), json!({ "weight": n }))).collect();
    let expected = json!({ "version": 20, "settings": { "servers": servers } }).to_string();
    assert_eq!(cluster.zklb("config get --json").await.unwrap().trim(), expected);
    watch.prints(&expected).await;
    watch.signal(Signal::INT);
    assert!(watch.exit().await.success());
}

#[tokio::test]
async fn a_bad_edit_is_refused_whole_and_says_what_to_write() {
    let cluster = Cluster::shared().await;
    for (edit, cause) in [
        ("set rebalance=off wieght=2", "there is no setting \"wieght\", only weight,"),
        ("set rebalance=off heartbeat 2", "heartbeat cannot be \"2\": write a time with its unit"),
        ("set weight 2", "name it with --server"),
        ("set heartbeat=1s --server 127.0.0.1:1", "leave out --server"),
        ("set max-connections -1", "write a whole number"),
        ("set rebalance", "rebalance needs a value"),
        ("unset wieght", "there is no setting"),
    ] {
        let error = cluster.zklb(&format!("config {edit}")).await.unwrap_err();
        assert!(error.contains(cause), "{edit}: {error}");
    }
    assert_eq!(cluster.zklb("config get").await.unwrap(), "version 0: nothing is set\n");

    cluster.zklb("config set heartbeat=1s").await.unwrap();
    assert!(cluster.zklb("config unset heartbeat wieght").await.is_err());
    assert_eq!(cluster.zklb("config get heartbeat").await.unwrap(), "1s\n");
}

#[tokio::test]
async fn a_newcomer_takes_what_is_valid_in_a_bad_document_and_its_faults_are_mended_one_by_one() {
    let cluster = Cluster::shared().await;
    cluster.zklb("config set rebalance on").await.unwrap();
    let bad =
        json!({ "heartbeat": 3, "max-connections": 5, "servers": { "db:1": { "weight": 0 } } });
    let path = format!("/zklb/{}/settings", cluster.name);
    cluster.observer().await.set_data(&path, bad.to_string().as_bytes(), None).await.unwrap();
    let server = cluster.server("").await;
    server.logs("taking only the valid settings").await;
    published(&cluster, 1, 5).await;

    cluster.zklb("config set heartbeat 3s").await.unwrap();
    assert!(cluster.zklb("config get").await.unwrap_err().contains("the server db:1, weight"));
    cluster.zklb("config unset weight --server db:1").await.unwrap();
    assert_eq!(cluster.zklb("config get max-connections").await.unwrap(), "5\n");
}

#[tokio::test]
async fn a_reader_keeps_its_last_good_document_and_says_why() {
    let cluster = Cluster::shared().await;
    cluster.zklb("config set max-connections 20").await.unwrap();
    let server = cluster.server("--max-connections 30").await;
    let runner = cluster.runner(1, "");
    let zk = cluster.observer().await;
    let path = format!("/zklb/{}/settings", cluster.name);

    for (text, why) in [
        ("{\"max-connections\": 5,", "is not JSON"),
        ("{\"max-connections\": 5, \"later\": 1, \"heartbeat\": 3}", "with its unit"),
    ] {
        zk.set_data(&path, text.as_bytes(), None).await.unwrap();
        server.logs(why).await;
        runner.logs(why).await;
        published(&cluster, 1, 20).await;
        let error = cluster.zklb("config set rebalance off").await.unwrap_err();
        assert!(error.contains(why) && error.contains("zklb config reset"), "{error}");
        assert_eq!(zk.get_data(&path).await.unwrap().0, text.as_bytes());
    }
    assert!(cluster.zklb("config unset heartbeat").await.unwrap().contains("later=1"));
    published(&cluster, 1, 5).await;
    server.logs("ignoring \"later\"").await;

    zk.set_data(&path, b"oops", None).await.unwrap();
    assert_eq!(cluster.zklb("config reset").await.unwrap(), "oops\n");
    published(&cluster, 1, 30).await;
}

#[tokio::test]
async fn clients_take_their_timeouts_from_the_settings() {
    let cluster = Cluster::shared().await;
    cluster.zklb("config set heartbeat=200ms connect-timeout=100ms").await.unwrap();
    let hour = Duration::from_secs(3600);
    let client = Client::builder(cluster.service()).heartbeat(hour).connect_timeout(hour).build();
    // A pick waits only briefly for the settings. With no server, a connect that gives up shows that they have come.
    let gives_up = async || timeout(Duration::from_secs(1), client.connect()).await.is_ok();
    eventually("the settings", gives_up).await;

    let server = cluster.server("").await;
    let connect = async {
        loop {
            if let Ok(connected) = client.connect_with_events().await {
                break connected;
            }
        }
    };
    let (session, mut events) = in_time("a session", connect).await;
    server.signal(Signal::STOP);
    let lost = in_time("a missed heartbeat", events.recv()).await;
    assert!(matches!(lost, Some(Event::Lost { cause: Loss::Silent(_), .. })), "{lost:?}");
    assert!(!in_time("the connect timeout", session.call("")).await.unwrap_err().may_have_run());
}
