//! A tonic client whose channels each go to the least loaded `axum-server`. It prints where they are whenever that
//! changes, so start and stop servers while it runs.
//!
//! ```text
//! cargo run --bin tonic-client -- 60
//! ```

use std::env;
use std::time::Duration;

use anyhow::Context;
use tokio::time::sleep;
use tonic::Code;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use zklb_client::{Connector, Service};

const PAUSE: Duration = Duration::from_millis(200);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let channels = env::args().nth(1).and_then(|count| count.parse::<u32>().ok());
    let zk = env::var("ZKLB_ZK").unwrap_or("127.0.0.1:2181".into());
    let connector = Connector::new(Service::new(&zk, "api")?);
    for _ in 0..channels.context("usage: tonic-client CHANNELS")? {
        // The URI only fills in each request's `:authority`.
        let channel =
            Endpoint::from_static("http://api").connect_with_connector(connector.clone()).await?;
        tokio::spawn(call(channel));
    }

    let mut shown = Vec::new();
    loop {
        let now = Vec::from_iter(
            connector.streams_by_server().iter().map(|(server, count)| format!("{server}={count}")),
        );
        if now != shown {
            println!("{}", now.join(" "));
        }
        shown = now;
        sleep(PAUSE).await;
    }
}

/// A channel whose connection has ended connects again at its next call.
async fn call(channel: Channel) {
    let mut health = HealthClient::new(channel);
    loop {
        match health.check(HealthCheckRequest::default()).await {
            Ok(_) => {}
            // tonic cancels a call that was still in its queue when the connection ended, and has no retries.
            Err(status) if status.code() == Code::Cancelled => continue,
            Err(status) => eprintln!("a call failed: {status:?}"),
        }
        sleep(PAUSE).await;
    }
}
