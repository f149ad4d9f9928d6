//! What else is under the registry path.

use serde_json::json;
use zklb_testkit::Cluster;

#[tokio::test]
async fn a_misspelt_service_gets_the_names_of_those_that_exist_with_the_nearest_first() {
    let cluster = Cluster::shared().await;
    let root = format!("--registry-path /{}", cluster.name);
    let _servers = [
        cluster.server(&format!("{root} --service chat")).await,
        cluster.server(&format!("{root} --service redis")).await,
    ];
    let listener = cluster.listener(&format!("{root} --service rediss")).await;
    listener.logs(r#"the services there are "redis", "chat""#).await;
}

#[tokio::test]
async fn spring_clouds_records_draw_a_warning_from_their_readers_and_from_servers_beside_them() {
    let cluster = Cluster::start(1).await;
    let payload =
        json!({"@class": "org.springframework.cloud.zookeeper.discovery.ZookeeperInstance"});
    cluster.put_record("app", json!({"address": "127.0.0.1", "port": 1, "payload": payload})).await;
    let warning = "/services: each of them wakes at every count";
    cluster.listener("").await.logs(warning).await;
    cluster.server("--service other").await.logs(warning).await;
}
