//! paho's clients, which publish to mosquitto.

use std::process::Command;

use tokio::time::sleep;
use zklb_localzk::free_port;
use zklb_testkit::stock::{Clients, Fleet, StockServer};
use zklb_testkit::{Cluster, Process, Program, Signal, eventually_eq};

use super::REVIEWS;

const USE_ANOTHER_SERVER: u16 = 0x9C;
/// What paho reports when a connection ends with no DISCONNECT.
const CONNECTION_LOST: u16 = 7;
const CONSENTED: Option<&str> = Some("--protocol mqtt --rebalance-streams");

/// Prints the topic and the payload of all that is published on the broker at `port`.
pub(super) async fn subscriber(port: u16) -> Process {
    let arguments = format!("-h 127.0.0.1 -p {port} -t # -v");
    let subscriber = Process::spawn(Command::new("mosquitto_sub").args(arguments.split(' ')));
    subscriber.prints("broker").await;
    subscriber
}

/// Every reading has reached one broker once, and no will has reached any.
pub(super) async fn nothing_is_lost(mut devices: Clients, subscribers: &[Process]) {
    let published = devices.finish().await;
    assert_eq!(devices.failures(), [""; 0]);
    let seen = |topic: &str| {
        let lines = String::from_iter(subscribers.iter().map(Process::stdout));
        let payloads = lines.lines().filter_map(|line| line.strip_prefix(topic)?.parse().ok());
        let mut numbers = Vec::<u32>::from_iter(payloads);
        numbers.sort_unstable();
        numbers
    };
    assert_eq!(seen("wills "), [0; 0]);
    let missing = async || {
        let readings = seen("readings ");
        Vec::from_iter((0..published).filter(|number| readings.binary_search(number).is_err()))
    };
    eventually_eq("the missing readings", [0; 0], missing).await;
    assert_eq!(seen("readings ").len(), published as usize);
}

#[tokio::test]
async fn a_join_disconnects_nobody_without_consent_and_a_drain_loses_nothing() {
    let cluster = Cluster::shared().await;
    let mut fleet =
        Fleet::start(&cluster, StockServer::Mosquitto, 1, Some("--protocol mqtt")).await;
    let first = subscriber(fleet.ports()[0]).await;
    let listener = cluster.listener("").await;
    let devices = Clients::paho_devices(listener.port, 6, "3.1.1", "tcp");
    devices.arrive(fleet.ports()).await;
    fleet.add().await;
    let second = subscriber(fleet.ports()[1]).await;
    sleep(REVIEWS).await;
    assert_eq!(devices.close_codes(), [0; 0]);

    cluster.zklb(&format!("drain 127.0.0.1:{} --wait", fleet.ports()[0])).await.unwrap();
    devices.arrive(&fleet.ports()[1..]).await;
    assert_eq!(devices.close_codes(), [CONNECTION_LOST; 6]);
    nothing_is_lost(devices, &[first, second]).await;
}

#[tokio::test]
async fn with_consent_a_join_and_a_stop_publish_no_will_and_lose_nothing() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::start(&cluster, StockServer::Mosquitto, 2, CONSENTED).await;
    let subscribers = [subscriber(fleet.ports()[0]).await, subscriber(fleet.ports()[1]).await];
    let second = format!("127.0.0.1:{}", fleet.ports()[1]);
    cluster.zklb(&format!("drain {second} --wait")).await.unwrap();
    let listener = cluster.listener("").await;
    let devices = Clients::paho_devices(listener.port, 6, "5", "tcp");
    devices.arrive(&fleet.ports()[..1]).await;

    cluster.zklb(&format!("undrain {second}")).await.unwrap();
    devices.level(fleet.ports()).await;
    fleet.forwarder(0).signal(Signal::TERM);
    devices.arrive(&fleet.ports()[1..]).await;
    let codes = devices.close_codes();
    assert!(codes.len() >= 6 && codes.iter().all(|it| *it == USE_ANOTHER_SERVER), "{codes:?}");
    nothing_is_lost(devices, &subscribers).await;
}

#[tokio::test]
async fn a_drain_of_mqtt_within_websockets_publishes_no_will_and_loses_nothing() {
    let cluster = Cluster::shared().await;
    let websockets = free_port().unwrap();
    let config = format!(
        "allow_anonymous true\nmax_inflight_messages 0\n\
         listener {websockets} 127.0.0.1\nprotocol websockets\nsocket_domain ipv4\nlistener PORT 127.0.0.1"
    );
    let broker =
        Program::start(free_port().unwrap(), "/usr/sbin/mosquitto -c config", &config).await;
    let port = broker.port;
    Process::run(&format!("mosquitto_pub -h 127.0.0.1 -p {port} -t broker -q 1 -r -m {port}"))
        .await;
    let subscriber = subscriber(port).await;
    let first = cluster.forward(websockets, "--protocol websocket").await;
    let listener = cluster.listener("").await;
    let devices = Clients::paho_devices(listener.port, 3, "3.1.1", "websockets");
    devices.arrive(&[port]).await;

    let _second = cluster.forward(websockets, "--protocol websocket").await;
    cluster.zklb(&format!("drain {} --wait", first.address())).await.unwrap();
    eventually_eq("the connections so far", 6, async || devices.connections()).await;
    nothing_is_lost(devices, &[subscriber]).await;
}

/// Adds a second broker and restarts the first, under clients that publish at QoS 1. Each connection that ends must do
/// so with `code`.
async fn clients_move_and_every_publish_is_acknowledged(version: &str, code: u16) {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::start(&cluster, StockServer::Mosquitto, 1, CONSENTED).await;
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
