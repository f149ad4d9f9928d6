//! Moving the connections of gRPC, WebSocket and MQTT, with stock programs at both ends.

pub mod drain;
pub mod grpc;
pub mod relay;
mod script;
pub mod tonic_client;
pub mod websocket;

use std::time::{Duration, Instant};

use tokio::time::sleep;
use zklb_testkit::stock::Clients;

/// The seconds until `clients` are level on `ports`, unless `patience` ends first.
async fn until_level(clients: &Clients, ports: &[u16], patience: Duration) -> Option<f64> {
    let began = Instant::now();
    while !clients.is_level(ports) {
        if began.elapsed() > patience {
            return None;
        }
        sleep(Duration::from_millis(50)).await;
    }
    Some(began.elapsed().as_secs_f64())
}
