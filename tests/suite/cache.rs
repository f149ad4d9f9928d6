//! `--cache-file`.

use std::fs;
use std::path::Path;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;
use tokio::time::sleep;
use zklb_client::{Client, ConnectError, Service};
use zklb_localzk::free_port;
use zklb_testkit::{
    Cluster, Fault, Greeter, ListenerProcess, Process, Proxy, Runner, Signal, eventually,
    eventually_eq, greeted, spread,
};

/// Runs a console for one request, and returns its log.
async fn say_hello(cluster: &Cluster, cache: &Path) -> String {
    let mut console = Process::spawn(cluster.command("client-runner", "--cache-file").arg(cache));
    console.write("hello\n");
    assert!(console.exit().await.success(), "{}", console.stderr());
    assert_eq!(console.stdout(), "hello\n");
    console.stderr()
}

#[tokio::test]
async fn a_client_starts_from_the_file_while_zookeeper_is_down_and_then_follows_zookeeper() {
    let mut cluster = Cluster::start(1).await;
    let scratch = TempDir::new().unwrap();
    let cache = scratch.path().join("not yet/servers.json");
    let servers = [cluster.server("").await, cluster.server("--weight 3").await];
    assert!(!say_hello(&cluster, &cache).await.contains("cache file"));

    cluster.ensemble.nodes_mut()[0].kill();
    let mut command = cluster.command("client-runner", "--cache-file");
    command.arg(&cache);
    let runner = Runner::start(command, 40);
    runner.logs("using the 2 servers in").await;
    runner.landed().await;
    assert_eq!([servers[0].count().await, servers[1].count().await], [10, 30]);

    cluster.ensemble.revive().await.unwrap();
    let third = cluster.server("").await.address().to_string();
    eventually("the file", async || fs::read_to_string(&cache).unwrap().contains(&third)).await;
    assert_eq!(fs::read_dir(cache.parent().unwrap()).unwrap().count(), 1);
}

/// A runner whose answers from ZooKeeper come through `way`.
fn far_runner(cluster: &Cluster, way: &Proxy, cache: &Path, sessions: u32) -> Runner {
    let flags = format!("--zk {} --cache-file {}", way.address(), cache.display());
    cluster.runner(sessions, &flags)
}

#[tokio::test]
async fn sessions_land_from_the_file_ahead_of_zookeeper_but_only_on_a_level_fleet() {
    let cluster = Cluster::start(1).await;
    let scratch = TempDir::new().unwrap();
    let cache = scratch.path().join("servers.json");
    let way = Proxy::start(cluster.zk.rsplit(':').next().unwrap().parse().unwrap());
    let mut servers = cluster.servers_with(2, "--no-rebalance").await;
    let writer = far_runner(&cluster, &way, &cache, 2);
    writer.landed().await;
    writer.finish().await;
    cluster.settles(&servers, 0).await;

    // The list of servers stays unknown for the second that a client waits before it relies on the file.
    way.set(Fault::BlackHole);
    let client = Client::builder(Service::new(&way.address(), &cluster.name).unwrap());
    let client = client.cache_file(&cache).build();
    let session = client.connect().await.unwrap();
    let error = client.last_connect_error();
    assert!(matches!(error, Some(ConnectError::NoDirectory { .. })), "{error:?}");
    drop((session, client));

    way.set(Fault::Late(Duration::from_millis(50)));
    let first = far_runner(&cluster, &way, &cache, 100);
    first.landed().await;
    servers.push(cluster.server("--no-rebalance").await);
    let outdated = scratch.path().join("outdated.json");
    fs::write(&outdated, without_server(&cache, &servers[2].address().to_string())).unwrap();
    // This outlasts what the old servers have known of being level.
    sleep(Duration::from_secs(3)).await;
    let second = far_runner(&cluster, &way, &outdated, 50);
    second.landed().await;
    let counts = cluster.settles(&servers, 150).await;
    assert!(spread(&counts) <= 4, "{counts:?}");
}

fn without_server(cache: &Path, address: &str) -> String {
    let mut content: Value = fs::read_to_string(cache).unwrap().parse().unwrap();
    content["servers"].as_array_mut().unwrap().retain(|server| server["address"] != address);
    content.to_string()
}

#[tokio::test]
async fn the_file_of_another_ensemble_is_not_tried_while_zookeeper_answers() {
    let staging = Cluster::shared().await;
    let mut production = Cluster::start(1).await;
    production.name = staging.name.clone();
    let scratch = TempDir::new().unwrap();
    let cache = scratch.path().join("servers.json");
    let servers = [staging.server("").await, production.server("").await];
    say_hello(&staging, &cache).await;

    let runner = production.runner(10, &format!("--cache-file {}", cache.display()));
    runner.landed().await;
    assert_eq!([servers[0].count().await, servers[1].count().await], [0, 10]);
}

#[tokio::test]
async fn trouble_with_the_file_is_a_warning_and_loses_nothing() {
    let cluster = Cluster::shared().await;
    let scratch = TempDir::new().unwrap();
    let _server = cluster.server("").await;
    let cache = scratch.path().join("notes.txt");
    fs::write(&cache, "not ours").unwrap();
    assert!(say_hello(&cluster, &cache).await.contains("it is damaged"));
    assert_eq!(fs::read_to_string(cache.with_extension("txt.bad")).unwrap(), "not ours");
    assert!(!say_hello(&cluster, &cache).await.contains("cache file"));

    assert!(say_hello(&cluster, scratch.path()).await.contains("not a regular file"));
    assert!(say_hello(&cluster, &cache.join("under")).await.contains("Not a directory"));
}

/// Waits until the file lists exactly the servers at `ports` of loopback.
async fn lists(cache: &Path, ports: &[u16]) {
    let mut expected = Vec::from_iter(ports.iter().map(|port| format!("127.0.0.1:{port}")));
    expected.sort();
    eventually_eq("the servers in the file", Some(expected), async || {
        let content: Value = fs::read_to_string(cache).ok()?.parse().unwrap();
        let servers = content["servers"].as_array().unwrap().iter();
        Some(
            servers
                .map(|server| server["address"].as_str().unwrap().to_owned())
                .collect::<Vec<_>>(),
        )
    })
    .await;
}

/// Starts a listener that has only the file.
async fn listener_without_zookeeper(cluster: &Cluster, cache: &Path) -> ListenerProcess {
    let nowhere = free_port().unwrap();
    let flags =
        format!("--zk 127.0.0.1:{nowhere} --connect-timeout 2s --cache-file {}", cache.display());
    cluster.listener(&flags).await
}

#[tokio::test]
async fn the_file_holds_no_plain_server_that_is_drained_or_has_left() {
    let cluster = Cluster::shared().await;
    let scratch = TempDir::new().unwrap();
    let cache = scratch.path().join("servers.json");
    let (kept, drained) = tokio::join!(Greeter::start(), Greeter::start());
    let mut observers =
        [cluster.observe(kept.port, "").await, cluster.observe(drained.port, "").await];
    let _writer = cluster.listener(&format!("--cache-file {}", cache.display())).await;
    lists(&cache, &[kept.port, drained.port]).await;

    cluster.zklb(&format!("drain 127.0.0.1:{} --keep", drained.port)).await.unwrap();
    lists(&cache, &[kept.port]).await;
    let reader = listener_without_zookeeper(&cluster, &cache).await;
    reader.logs("using the 1 server in").await;
    assert!(reader.open(20).await.iter().all(|(port, _)| *port == kept.port));

    // With no notice of a drain, only the emptied list tells that the last server has gone.
    for observer in &mut observers {
        observer.signal(Signal::KILL);
        observer.exit().await;
    }
    cluster.clear().await;
    lists(&cache, &[]).await;
}

#[tokio::test]
async fn a_plain_server_in_a_file_that_is_over_five_minutes_old_is_not_dialled() {
    let cluster = Cluster::shared().await;
    let scratch = TempDir::new().unwrap();
    let cache = scratch.path().join("servers.json");
    let program = Greeter::start().await;
    let _observer = cluster.observe(program.port, "").await;
    let writer = cluster.listener(&format!("--cache-file {}", cache.display())).await;
    lists(&cache, &[program.port]).await;
    drop(writer);

    Process::run(&format!("touch -t 202001010000 {}", cache.display())).await;
    let reader = listener_without_zookeeper(&cluster, &cache).await;
    greeted(reader.port).await.unwrap_err();
    reader.logs("not using 1 plain server in").await;
}
