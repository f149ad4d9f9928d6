//! `--cache-file`.

use std::fs;
use std::path::Path;

use tempfile::TempDir;
use zklb_testkit::{Cluster, Process, eventually};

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
    let (mut cluster, scratch) = (Cluster::start(1).await, TempDir::new().unwrap());
    let cache = scratch.path().join("not yet/servers.json");
    let servers = [cluster.server("").await, cluster.server("--weight 3").await];
    assert!(!say_hello(&cluster, &cache).await.contains("cache file"));

    cluster.ensemble.nodes_mut()[0].kill();
    let mut command = cluster.command("client-runner", "--cache-file");
    command.arg(&cache);
    let runner = zklb_testkit::Runner::start(command, 40);
    runner.logs("using the 2 servers in").await;
    runner.landed().await;
    assert_eq!([servers[0].count().await, servers[1].count().await], [10, 30]);

    cluster.ensemble.revive().await.unwrap();
    let third = cluster.server("").await.address().to_string();
    eventually("the file", async || fs::read_to_string(&cache).unwrap().contains(&third)).await;
    assert_eq!(fs::read_dir(cache.parent().unwrap()).unwrap().count(), 1);
}

#[tokio::test]
async fn trouble_with_the_file_is_a_warning_and_loses_nothing() {
    let (cluster, scratch) = (Cluster::shared().await, TempDir::new().unwrap());
    let (_server, cache) = (cluster.server("").await, scratch.path().join("notes.txt"));
    fs::write(&cache, "not ours").unwrap();
    assert!(say_hello(&cluster, &cache).await.contains("it is damaged"));
    assert_eq!(fs::read_to_string(cache.with_extension("txt.bad")).unwrap(), "not ours");
    assert!(!say_hello(&cluster, &cache).await.contains("cache file"));

    assert!(say_hello(&cluster, scratch.path()).await.contains("not a regular file"));
    assert!(say_hello(&cluster, &cache.join("under")).await.contains("Not a directory"));
}
