//! A tonic client whose channels each go to the least loaded `axum-server`. It prints where they are whenever that
//! changes, so start and stop servers while it runs.
//!
//! ```text
//! cargo run --bin tonic-client -- 60
//! ```

use std::env;
use std::error::Error;
use std::iter::successors;
use std::time::Duration;

use anyhow::Context;
use tokio::time::sleep;
use tonic::Status;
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

/// A channel whose connection has ended connects again at its next call. tonic has no retries of its own.
async fn call(channel: Channel) {
    let mut health = HealthClient::new(channel);
    loop {
        match health.check(HealthCheckRequest::default()).await {
            Ok(_) => {}
            Err(status) if never_ran(&status) => continue,
            Err(status) => eprintln!("a call failed: {status:?}"),
        }
        sleep(PAUSE).await;
    }
}

/// Whether the call came too late for a connection that was closing: hyper dropped it from its queue, or the
/// server's GOAWAY ruled it out.
fn never_ran(status: &Status) -> bool {
    let mut causes = successors(status.source(), |&cause| cause.source());
    causes.any(|cause| {
        cause.downcast_ref().is_some_and(hyper::Error::is_canceled)
            || cause.downcast_ref().is_some_and(|it: &h2::Error| it.is_go_away() && it.is_remote())
    })
}
