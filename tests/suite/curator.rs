//! Stock Apache Curator, from Debian's packages, on the other side of ZooKeeper.

use std::path::Path;
use std::process::Command;

use zklb_registry::{Directory, Protocol};
use zklb_testkit::{Cluster, Process, eventually_eq};

const JARS: &str = "zookeeper zookeeper-jute curator-client curator-framework curator-recipes \
    curator-x-discovery guava jackson-core jackson-databind jackson-annotations slf4j-api slf4j-nop";

fn java(source: &str) -> Command {
    let jars: Vec<_> = JARS.split(' ').map(|jar| format!("/usr/share/java/{jar}.jar")).collect();
    for jar in &jars {
        assert!(Path::new(jar).exists(), "{jar} is missing; scripts/test installs it");
    }
    let mut java = Command::new("java");
    java.args(["-cp", &jars.join(":")])
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("curator").join(source));
    java
}

#[tokio::test]
async fn curator_lists_our_servers_and_we_list_its_instances() {
    let cluster = Cluster::start(1).await;
    let servers = cluster.servers(2).await;
    let curator = Process::spawn(java("Discover.java").args([&cluster.zk, &cluster.name]));
    curator.prints("registered").await;
    for server in &servers {
        assert!(curator.stdout().contains(&format!("http://{} enabled=true", server.address())));
    }

    let directory = Directory::open(&cluster.service());
    eventually_eq("the directory", 3, async || directory.snapshot().entries().len()).await;
    let theirs = directory.snapshot().entries()[2].record.clone();
    assert_eq!(
        (theirs.address.to_string(), theirs.protocol),
        ("127.0.0.9:9".into(), Protocol::Tcp)
    );
}
