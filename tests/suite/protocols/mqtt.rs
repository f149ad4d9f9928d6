//! paho's clients, which publish to mosquitto at QoS 1.

use zklb_testkit::Cluster;
use zklb_testkit::stock::{Clients, Fleet, StockServer};

const USE_ANOTHER_SERVER: u16 = 0x9C;
/// What paho reports when a connection ends with no DISCONNECT.
const CONNECTION_LOST: u16 = 7;

/// Adds a second broker and restarts the first. Each connection that ends must do so with `code`.
async fn clients_move_and_every_publish_is_acknowledged(version: &str, code: u16) {
    let cluster = Cluster::shared().await;
    let mut fleet =
        Fleet::start(&cluster, StockServer::Mosquitto, 1, Some("--protocol mqtt")).await;
    let listener = cluster.listener("").await;
    let mut clients = Clients::paho(listener.port, 12, version);
    clients.level(fleet.ports()).await;
    fleet.add().await;
    clients.level(fleet.ports()).await;
    fleet.restart(0, &clients).await;
    clients.level(fleet.ports()).await;
    clients.finish_unharmed().await;
    let codes = clients.close_codes();
    assert!(codes.len() >= 10 && codes.iter().all(|it| *it == code), "{codes:?}");
}

#[tokio::test]
async fn version_5_is_told_to_use_another_server_and_loses_no_publish() {
    clients_move_and_every_publish_is_acknowledged("5", USE_ANOTHER_SERVER).await;
}

#[tokio::test]
async fn version_3_1_1_is_closed_and_loses_no_publish() {
    clients_move_and_every_publish_is_acknowledged("3.1.1", CONNECTION_LOST).await;
}
