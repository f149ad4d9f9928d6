//! Python's websockets and a real Chromium.

use serde_json::json;
use tokio::time::sleep;
use zklb_testkit::stock::{Clients, Fleet, StockServer};
use zklb_testkit::{Browser, Cluster};

use super::REVIEWS;

const FLAGS: Option<&str> = Some("--protocol websocket");
const CONSENTED: Option<&str> = Some("--protocol websocket --rebalance-streams");
const SERVICE_RESTART: u16 = 1012;

#[tokio::test]
async fn a_fourth_server_closes_little_more_than_its_share_of_clients_that_are_slow_to_return() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::start(&cluster, StockServer::Websockets, 3, CONSENTED).await;
    let listener = cluster.listener("").await;
    let mut clients = Clients::websockets(listener.port, 400);
    clients.level(fleet.ports()).await;
    sleep(REVIEWS).await;
    assert_eq!(clients.close_codes(), [0; 0]);

    fleet.add().await;
    clients.level(fleet.ports()).await;
    sleep(REVIEWS).await;
    clients.level(fleet.ports()).await;
    clients.finish_unharmed().await;
    let codes = clients.close_codes();
    assert!(codes.len() <= 115, "{} were closed", codes.len());
    assert!(codes.iter().all(|code| *code == SERVICE_RESTART), "{codes:?}");
}

#[tokio::test]
async fn a_join_closes_nobody_without_consent_and_a_drain_loses_no_reply() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::start(&cluster, StockServer::SlowWebsockets, 1, FLAGS).await;
    let listener = cluster.listener("").await;
    let mut clients = Clients::websocket_requests(listener.port, 40);
    clients.arrive(fleet.ports()).await;
    fleet.add().await;
    sleep(REVIEWS).await;
    assert_eq!(clients.close_codes(), [0; 0]);

    cluster.zklb(&format!("drain 127.0.0.1:{} --wait", fleet.ports()[0])).await.unwrap();
    clients.arrive(&fleet.ports()[1..]).await;
    clients.finish_unharmed().await;
    assert_eq!(clients.close_codes(), [SERVICE_RESTART; 40]);
}

#[tokio::test]
async fn with_consent_a_join_levels_busy_clients_and_loses_no_reply() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::start(&cluster, StockServer::SlowWebsockets, 1, CONSENTED).await;
    let listener = cluster.listener("").await;
    let mut clients = Clients::websocket_requests(listener.port, 40);
    clients.arrive(fleet.ports()).await;
    fleet.add().await;
    clients.level(fleet.ports()).await;
    clients.finish_unharmed().await;
}

#[tokio::test]
async fn chromium_loads_a_page_from_the_same_port_and_sees_a_drain_as_a_clean_close() {
    const CONNECT: &str = "new Promise((greeted) => {
        const socket = new WebSocket(`ws://${location.host}/`);
        socket.onmessage = (message) => greeted(Number(message.data));
        window.ended = new Promise((end) => socket.onclose = (it) => end([it.code, it.wasClean]));
    })";
    let cluster = Cluster::shared().await;
    let fleet = Fleet::start(&cluster, StockServer::Websockets, 2, FLAGS).await;
    let listener = cluster.listener("").await;
    let browser = Browser::open(listener.port).await;
    browser.shows("h1", "plain HTTP").await;

    let greeting = browser.eval(CONNECT).await;
    let first = fleet.ports().iter().position(|port| greeting == *port).unwrap();
    cluster.zklb(&format!("drain 127.0.0.1:{}", fleet.front_ports()[first])).await.unwrap();
    assert_eq!(browser.eval("ended").await, json!([SERVICE_RESTART, true]));
    assert_eq!(browser.eval(CONNECT).await, fleet.ports()[1 - first]);
    assert_eq!(browser.errors().await, json!([]));
}
