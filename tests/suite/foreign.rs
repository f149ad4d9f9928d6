//! The folders of other registries, with records in the forms that their writers give them.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use zklb_client::{Connector, Service};
use zklb_testkit::{Cluster, Greeter, Pki};

/// Has a listener, a connector and `status` use a folder of two servers that are up and one that is not.
/// Returns the status of the first.
async fn use_folder(
    cluster: &Cluster,
    (parent, name): (&str, &str),
    child: &str,
    record: impl Fn(u16, bool) -> Option<Value>,
) -> Value {
    let programs = Greeter::many(3).await;
    let parent = format!("/{}{parent}", cluster.name);
    let folder = format!("{parent}/{name}");
    for (index, program) in programs.iter().enumerate() {
        if let Some(record) = record(program.port, index < 2) {
            cluster.put_record_in(&folder, &format!("{child}{index}"), record).await;
        }
    }
    // Finagle keeps weights beside the members.
    cluster.put_record_in(&folder, "vector_0000000009", json!({ "vector": [] })).await;

    let flags = format!("--registry-path {parent} --service {name}");
    let listener = cluster.listener(&flags).await;
    let streams = listener.open(6).await;
    let used = BTreeSet::from_iter(streams.iter().map(|(port, _)| *port));
    assert_eq!(used, [programs[0].port, programs[1].port].into(), "{folder}");
    let service = Service::new(&cluster.zk, name).unwrap().registry_path(parent.parse().unwrap());
    Connector::new(service).connect().await.unwrap();

    let text = cluster.zklb(&format!("status {flags}")).await.unwrap();
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let row = format!("127.0.0.1:{} {child}0 unknown", programs[0].port);
    assert!(text.contains(": an unknown number of sessions") && text.contains(&row), "{text}");
    let json = cluster.zklb(&format!("status --json {flags}")).await.unwrap();
    let json: Value = json.parse().unwrap();
    let servers = json["servers"].as_array().unwrap();
    for server in servers {
        let state = if server["port"] == programs[2].port { "draining" } else { "up" };
        assert_eq!(
            (server.get("connections"), &server["state"]),
            (Some(&Value::Null), &json!(state))
        );
    }
    servers.iter().find(|server| server["port"] == programs[0].port).unwrap().clone()
}

#[tokio::test]
async fn a_folder_of_finagle_nerve_kafka_or_spring_cloud_works_as_it_is() {
    let cluster = &Cluster::shared().await;
    let host = "127.0.0.1";
    let finagle =
        use_folder(cluster, ("/aurora/www/prod", "web"), "member_000000000", |port, is_up| {
            Some(json!({
                "serviceEndpoint": { "host": host, "port": port }, "shard": 0,
                "additionalEndpoints": { "health": { "host": host, "port": 1 } },
                "status": if is_up { "ALIVE" } else { "STOPPING" },
            }))
        });
    let nerve = use_folder(
        cluster,
        ("/nerve/services/db", "services"),
        "db_000000000",
        |port, is_up| {
            Some(
                json!({ "host": host, "port": port, "name": "db", "weight": if is_up { 10 } else { 0 } }),
            )
        },
    );
    let kafka = use_folder(cluster, ("/brokers", "ids"), "100", |port, is_up| {
        is_up.then(|| json!({
            "version": 5, "host": null, "port": -1, "endpoints": [format!("CLIENT://{host}:{port}")],
            "listener_security_protocol_map": { "CLIENT": "SASL_SSL" }, "rack": "dc1",
            "jmx_port": -1, "timestamp": "1798218053020", "features": {},
        }))
    });
    let spring = use_folder(cluster, ("/services", "shop"), "shop-", |port, is_up| {
        let metadata = json!({ "instance_status": if is_up { "" } else { "OUT_OF_SERVICE" } });
        Some(
            json!({ "address": host, "port": port, "sslPort": null, "payload": { "metadata": metadata } }),
        )
    });
    let (_, nerve, kafka, _) = tokio::join!(finagle, nerve, kafka, spring);
    assert_eq!((&nerve["weight"], &kafka["zone"]), (&json!(10), &json!("dc1")));

    let advice = cluster.zklb("status --service /brokers/ids").await.unwrap_err();
    assert!(advice.contains(r#"--registry-path "/brokers" --service "ids""#), "{advice}");
}

#[tokio::test]
async fn a_curator_instance_with_only_an_ssl_port_is_dialled_with_tls() {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let program = Greeter::start().await;
    let flags = format!("--plain --service {}-tls {}", cluster.name, pki.identity("tls", "server"));
    let server = cluster.forward(program.port, &flags).await;
    cluster
        .put_record("a", json!({ "address": "127.0.0.1", "port": null, "sslPort": server.port }))
        .await;

    assert_eq!(cluster.listener(&pki.trust("tls")).await.open(1).await[0].0, program.port);
    assert!(cluster.zklb("status").await.unwrap().contains("up, of another registry, TLS"));
}
