//! The processes that run the workload, each of which is this executable with `--worker`.

mod client;
mod holder;
mod http2;
mod plain_client;
mod program;
mod server;
mod sidecar;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, stdin};
use tracing_subscriber::fmt::format::Writer;
use zklb_client::Service;
use zklb_testkit::Process;
use zklb_zk::{Config, Credentials};

pub(crate) use self::holder::COUNTER;
use crate::history::{Event, Recorder, now};
use crate::members::{Member, Role, SESSION_TIMEOUT};

/// The credentials for ZooKeeper in a secure run.
pub(crate) const ZK_USER: &str = "soak";
pub(crate) const ZK_PASSWORD: &str = "soak";

/// All that a worker is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub(crate) member: Member,
    /// The run's folder.
    pub(crate) folder: PathBuf,
    /// The connect string, which leads through proxies that only this member uses.
    pub(crate) ensemble: String,
    pub(crate) addresses: Vec<Address>,
    /// The listener's port.
    pub(crate) listener: u16,
    /// The ports of the listeners of the two HTTP/2 services, the forwarded one first.
    pub(crate) http2_listeners: [u16; 2],
    /// The folder of the certificates, in a secure run.
    pub(crate) pki: Option<PathBuf>,
}

/// Where a server or a program is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    pub(crate) server: Member,
    pub(crate) port: u16,
    /// The port of the proxy or the forwarder in front of it. An observed program has neither, so this is its own port.
    pub(crate) advertised: u16,
}

impl Spec {
    /// Adds what `process` has logged to the log of this member in the run's folder.
    pub(crate) fn save_log(&self, process: &Process) {
        let path = self.folder.join(format!("{}.log", self.member));
        if let Ok(mut log) = File::options().create(true).append(true).open(path) {
            let _ = log.write_all(process.stderr().as_bytes());
        }
    }

    fn zookeeper(&self) -> anyhow::Result<Config> {
        let credentials = self.pki.as_ref().map(|_| Credentials::digest(ZK_USER, ZK_PASSWORD));
        let config = Config::new(self.ensemble.parse()?).session_timeout(SESSION_TIMEOUT);
        Ok(config.credentials(credentials.transpose()?))
    }

    pub(crate) fn address_of(&self, server: Member) -> anyhow::Result<Address> {
        self.addresses.iter().find(|it| it.server == server).copied().context("no address")
    }

    fn service(&self) -> anyhow::Result<Service> {
        Ok(Service::on(self.zookeeper()?, self.member.service())?)
    }
}

/// Runs the worker that the JSON in `spec` describes, and exits.
pub(crate) async fn run(spec: &str) -> anyhow::Result<()> {
    let spec: Spec = serde_json::from_str(spec)?;
    let history = Recorder::open(&spec.folder)?.of(spec.member);
    let clock: fn(&mut Writer<'_>) -> _ = |line| write!(line, "{:.3}", now());
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .with_timer(clock)
        .init();
    // A panic in a background task would otherwise go unseen.
    let panics = history.clone();
    std::panic::set_hook(Box::new(move |panic| {
        let _ = panics.record(Event::Crashed(panic.to_string()));
    }));

    let outcome = match spec.member.0 {
        Role::Server | Role::HaServer => server::run(&spec, &history).await,
        Role::Client | Role::HaClient => client::run(&spec, &history).await,
        Role::Holder => holder::run(&spec, &history).await,
        Role::Program => program::run(&spec, &history).await,
        Role::Sidecar if spec.member.is_forwarded() => sidecar::forward(&spec).await,
        Role::Sidecar => sidecar::observe(&spec).await,
        Role::Listener => sidecar::listen(&spec).await,
        Role::PlainClient => plain_client::run(&spec, &history).await,
        Role::Http2Program => http2::serve(&spec, &history).await,
        Role::Http2Client => http2::call(&spec, &history).await,
        Role::Ensemble | Role::Node | Role::Agent => {
            Err(anyhow::anyhow!("{} is another program", spec.member))
        }
    };
    if let Err(error) = outcome {
        history.record(Event::Crashed(format!("{error:#}")))?;
    }
    // Returning would block, because the runtime waits for its read of stdin.
    std::process::exit(0)
}

/// Waits for the end of stdin, which comes also if the runner is killed.
async fn end_of_input() {
    let _ = stdin().read_u8().await;
}
