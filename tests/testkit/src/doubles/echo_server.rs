//! An echo server that a test can make slow or faulty, and that counts what it runs.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use zklb_client::Address;
use zklb_server::{Builder, Rejection, Request};

use crate::doubles::peer::true_count;
use crate::doubles::test_server::TestServer;

/// How an [`EchoServer`] server treats each request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behaviour {
    /// The server echoes the request at once.
    Healthy,
    /// The server echoes the request after this long.
    Slow(Duration),
    /// The server holds the request until its behaviour is changed.
    Stuck,
    /// The handler returns an error.
    Failing,
    /// The handler rejects the request as a bad one.
    Rejecting,
}

/// A server in the test's own process.
pub struct EchoServer {
    server: TestServer,
    behaviour: watch::Sender<Behaviour>,
    runs: Arc<AtomicU64>,
}

impl EchoServer {
    /// Starts a healthy server.
    pub async fn start(settings: Builder) -> Self {
        let (behaviour, behaviours) = watch::channel(Behaviour::Healthy);
        let runs = Arc::<AtomicU64>::default();
        let counter = runs.clone();
        let handler = move |request: Request| {
            counter.fetch_add(1, Ordering::Relaxed);
            let mut behaviours = behaviours.clone();
            async move {
                let behaviour =
                    *behaviours.wait_for(|behaviour| *behaviour != Behaviour::Stuck).await?;
                match behaviour {
                    Behaviour::Slow(time) => tokio::time::sleep(time).await,
                    Behaviour::Failing => return Err("told to fail".into()),
                    Behaviour::Rejecting => {
                        return Err(Rejection::bad_request("not like that").into());
                    }
                    Behaviour::Healthy | Behaviour::Stuck => {}
                }
                Ok(request.into_payload())
            }
        };
        Self {
            server: TestServer::with(settings.stateless(true), move |_| handler.clone()).await,
            behaviour,
            runs,
        }
    }

    /// Starts `count` healthy servers.
    pub async fn several(count: usize, settings: Builder) -> Vec<Self> {
        let mut servers = Vec::new();
        for _ in 0..count {
            servers.push(Self::start(settings.clone()).await);
        }
        servers
    }

    /// Changes how the server treats requests, including those that are stuck.
    pub fn set_behaviour(&self, behaviour: Behaviour) {
        self.behaviour.send_replace(behaviour);
    }

    /// How many requests have reached its handlers.
    pub fn runs(&self) -> u64 {
        self.runs.load(Ordering::Relaxed)
    }

    /// The number of sessions, as the server itself counts them.
    pub async fn count(&self) -> u32 {
        true_count(self.address.port()).await
    }
}

impl Deref for EchoServer {
    type Target = TestServer;

    fn deref(&self) -> &TestServer {
        &self.server
    }
}

/// The address of each of `servers`.
pub fn addresses(servers: &[EchoServer]) -> Vec<Address> {
    servers.iter().map(|server| server.address.clone()).collect()
}

/// The number of sessions on each of `servers`.
pub async fn counts(servers: &[EchoServer]) -> Vec<u32> {
    let mut counts = Vec::new();
    for server in servers {
        counts.push(server.count().await);
    }
    counts
}
