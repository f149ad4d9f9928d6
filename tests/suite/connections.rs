//! `zklb connections`.

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use zklb_localzk::free_port;
use zklb_testkit::{Cluster, Greeter, Upgradable, forwarder_table, greeted, listener_table};

use crate::streams::is_reset;

#[tokio::test]
async fn streams_are_listed_filtered_and_closed_and_keep_their_history_through_an_upgrade() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let [entrance, direct] = [(); 2].map(|()| free_port().unwrap());
    let inner = format!("{}-inner", cluster.name);
    let outer = format!("{}-outer", cluster.name);
    let config = format!(
        "access-log = \"-\"\n{}servers = \"127.0.0.1:{}\"\n{}plain = true",
        listener_table(&outer, entrance),
        program.port,
        forwarder_table(&inner, direct, program.port),
    );
    let mut agent = Upgradable::agent(&cluster, &config).await;
    agent.logs("registered as").await;
    let control = agent.control();
    let ask = async |flags: &str| {
        cluster.zklb(&format!("connections --control {} {flags}", control.display())).await
    };
    let list = async |flags: &str| {
        let lines = ask(&format!("--json {flags}")).await.unwrap();
        Vec::from_iter(lines.lines().map(|line| line.parse::<Value>().unwrap()))
    };
    assert_eq!(ask("").await.unwrap(), "0 connections\n");

    let (_, mut first) = greeted(direct).await.unwrap();
    let (_, _second) = greeted(entrance).await.unwrap();
    let client = first.local_addr().unwrap();
    first.write_all(b"hello").await.unwrap();
    first.read_exact(&mut [0; 5]).await.unwrap();
    let before = list(&format!("--client {client}")).await;
    let mut old = agent.replace().await;
    assert!(old.exit().await.success());
    assert_eq!(old.stdout(), "", "a stream that is handed over has not ended");

    let after = list(&format!("--service {inner}")).await;
    for key in ["client", "server", "bytes_in", "bytes_out"] {
        assert_eq!(after[0][key], before[0][key]);
    }
    assert!(after[0]["duration_ms"].as_u64() > before[0]["duration_ms"].as_u64());
    let server = format!("--server 127.0.0.1:{}", program.port);
    for (filter, count) in
        [("--client 127.0.0.1", 2), ("--client 10.0.0.1", 0), (&server, 2), ("--idle 1h", 0)]
    {
        assert_eq!(list(filter).await.len(), count, "{filter}");
    }
    let table = ask("").await.unwrap();
    assert!(table.starts_with("SERVICE") && table.contains(&client.to_string()), "{table}");

    let close = format!("--close {client}");
    assert!(
        ask(&format!("{close} --service other")).await.unwrap_err().contains("no connection from")
    );
    assert!(ask(&close).await.unwrap().ends_with("closed 1 connection\n"));
    is_reset(&mut first).await;
    assert_eq!(agent.ending(client).await, "operator_closed 5 7");
    assert_eq!(list("").await.len(), 1);

    assert!(ask("--close 127.0.0.1").await.unwrap_err().contains("an IP address and a port"));
    drop(agent);
    assert!(ask("").await.unwrap_err().contains("no process answers at"));
}
