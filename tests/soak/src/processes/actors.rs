//! The processes that the faults strike.

mod client;
mod holder;
mod plain_client;
mod program;
mod server;
mod sidecar;

use std::path::PathBuf;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, stdin};
use tracing_subscriber::fmt::format::Writer;
use zklb_client::Service;
use zklb_zk::{Config, Credentials};

pub(crate) use self::holder::COUNTER;
use crate::cast::{Member, Role, SESSION_TIMEOUT};
use crate::history::{Event, Recorder, now};

/// All that an actor is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) member: Member,
    /// The run's.
    pub(crate) folder: PathBuf,
    /// Through proxies of its own.
    pub(crate) ensemble: String,
    pub(crate) addresses: Vec<Address>,
    /// The listener's port.
    pub(crate) listener: u16,
    /// The folder of the certificates, in a secure run.
    pub(crate) pki: Option<PathBuf>,
}

/// Where a server or a program is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    pub(crate) server: Member,
    pub(crate) port: u16,
    /// That of the proxy or the forwarder in front of it. An observed program has neither, and this is its own.
    pub(crate) advertised: u16,
}

impl Part {
    fn zookeeper(&self) -> anyhow::Result<Config> {
        let credentials = self.pki.as_ref().map(|_| Credentials::digest("soak", "soak"));
        let config = Config::new(self.ensemble.parse()?).session_timeout(SESSION_TIMEOUT);
        Ok(config.credentials(credentials.transpose()?))
    }

    fn address_of(&self, server: Member) -> anyhow::Result<Address> {
        self.addresses.iter().find(|it| it.server == server).copied().context("no address")
    }

    fn service(&self) -> anyhow::Result<Service> {
        Ok(Service::on(self.zookeeper()?, self.member.0.service())?)
    }
}

/// Plays the part that the conductor has described, and exits.
pub(crate) async fn act(part: &str) -> anyhow::Result<()> {
    let part: Part = serde_json::from_str(part)?;
    let history = Recorder::open(&part.folder)?.of(part.member);
    let clock: fn(&mut Writer<'_>) -> _ = |line| write!(line, "{:.3}", now());
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .with_timer(clock)
        .init();
    // A panic in a background task would otherwise go unseen.
    let witness = history.clone();
    std::panic::set_hook(Box::new(move |panic| {
        let _ = witness.record(Event::Crashed(panic.to_string()));
    }));

    let outcome = match part.member.0 {
        Role::Server | Role::HaServer => server::run(&part, &history).await,
        Role::Client | Role::HaClient => client::run(&part, &history).await,
        Role::Holder => holder::run(&part, &history).await,
        Role::Program => program::run(&part, &history).await,
        Role::Sidecar if part.member.is_forwarded() => sidecar::forward(&part).await,
        Role::Sidecar => sidecar::observe(&part).await,
        Role::Listener => sidecar::listen(&part).await,
        Role::PlainClient => plain_client::run(&part, &history).await,
        Role::Ensemble | Role::Node => Err(anyhow::anyhow!("ZooKeeper plays that part")),
    };
    if let Err(error) = outcome {
        history.record(Event::Crashed(format!("{error:#}")))?;
    }
    // The runtime would wait for its read of stdin.
    std::process::exit(0)
}

/// Waits for the end of stdin, which comes also if the conductor is killed.
async fn curtain() {
    let _ = stdin().read_u8().await;
}
