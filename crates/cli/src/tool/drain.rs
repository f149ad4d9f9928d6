//! `zklb drain` and `zklb undrain`.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use clap::builder::BoolishValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::{sleep, timeout};
use zklb_log::warn;
use zklb_registry::{
    Drain, DrainOrder, Entry, Folder, Protocol, Record, Registry, Service, Snapshot, State,
};
use zklb_web::Survey;

use crate::flags::pace;
use crate::flags::zookeeper::ServiceFlags;
use crate::process::signals;
use crate::process::terminal::{BARS, plural, say};
use crate::tool::target::Target;

const POLL: Duration = Duration::from_millis(100);
const LINE_GAP: Duration = Duration::from_secs(1);
/// A live server has published its new state long before this.
const OBEYS_WITHIN: Duration = Duration::from_secs(10);
/// A server whose session has expired in an outage is listed again this soon after it.
const REGISTERS_WITHIN: Duration = Duration::from_secs(3);
const STALLED_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(after_help = "The order lasts until \"zklb undrain\", or until the server restarts.")]
pub(crate) struct Flags {
    /// Sessions to move in a second [default: the server's rebalancing rate]
    #[arg(long, env = "ZKLB_DRAIN_RATE", value_name = "N", value_parser = pace)]
    rate: Option<f64>,

    /// Show progress until the server is empty; Ctrl-C ends the wait, not the drain
    #[arg(long, env = "ZKLB_WAIT", value_parser = BoolishValueParser::new())]
    wait: bool,

    #[command(flatten)]
    which: Which,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Which {
    /// Its host:port, that of the program behind it, or its id as "zklb status" shows it
    #[arg(value_parser = Target::parse)]
    server: Target,

    #[command(flatten)]
    service: ServiceFlags,
}

pub(crate) async fn drain(Flags { rate, wait, which }: Flags) -> anyhow::Result<()> {
    which
        .with(async |server, listed| {
            let address = &server.entry.record.address;
            ensure!(
                !server.is_elected().await?,
                "{address} is an active/standby leader; send it SIGTERM to hand over"
            );
            server.drain.order(DrainOrder::new(rate)).await?;
            warn_of_shortage(&server.entry, listed);
            let sessions = server.turns(State::Draining).await?.connections;
            say(format_args!(
                "{address} is draining, with {}",
                plural(sessions.into(), "session")
            ))?;
            if !wait {
                return Ok(());
            }
            tokio::select! {
                () = signals::stop()? => bail!("interrupted; {address} goes on draining"),
                outcome = server.empties(sessions) => outcome,
            }
        })
        .await
}

pub(crate) async fn undrain(which: Which) -> anyhow::Result<()> {
    which
        .with(async |server, _| {
            let Record { address, state, .. } = &server.entry.record;
            if !server.drain.withdraw().await? && *state == State::Up {
                return Ok(say(format_args!("{address} was not draining"))?);
            }
            server.turns(State::Up).await?;
            Ok(say(format_args!("{address} admits sessions again"))?)
        })
        .await
}

struct Server {
    entry: Entry,
    folder: Folder,
    drain: Drain,
    service: Service,
}

impl Which {
    async fn with(
        self,
        act: impl AsyncFnOnce(&Server, &Snapshot) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let registry = Registry::open(self.service.service()?);
        let outcome = async {
            let folder = Folder::new(&registry);
            let listed = folder.read().await?;
            let entry = self.server.require(&listed, registry.service().name()).await?.clone();
            let Record { address, revision, .. } = &entry.record;
            ensure!(*revision > 0, "{address} was not registered by zklb, and takes no orders");
            let (drain, service) = (Drain::of(&registry, &entry.id)?, registry.service().clone());
            act(&Server { entry, folder, drain, service }, &listed).await
        };
        let outcome = outcome.await;
        registry.close().await;
        outcome
    }
}

fn is_framed(record: &Record) -> bool {
    record.protocol == Protocol::Framed
}

fn warn_of_shortage(Entry { id, record, .. }: &Entry, listed: &Snapshot) {
    let takes_over = |other: &&Entry| {
        other.id != *id
            && other.record.state == State::Up
            && is_framed(&other.record) == is_framed(record)
    };
    let room = |Entry { record, .. }: &Entry| {
        u64::from(record.max_connections.unwrap_or(u32::MAX).saturating_sub(record.connections))
    };
    let Record { address, connections, .. } = record;
    match listed.entries().iter().filter(takes_over).map(room).reduce(|a, b| a + b) {
        None if !is_framed(record) => warn!("{address} is the last server: no new stream can open"),
        None => warn!(
            "{address} is the last server: its sessions stay until another comes, and no new one can open"
        ),
        Some(room) if room < u64::from(*connections) => {
            warn!(
                "the other servers have room for {room} of its {connections} sessions; the rest stay"
            );
        }
        Some(_) => {}
    }
}

impl Server {
    async fn is_elected(&self) -> anyhow::Result<bool> {
        let mut survey = Survey::of(self.service.clone());
        let services = survey.read().await;
        survey.close().await;
        let address = Some(self.entry.record.address.to_string());
        Ok(services?.iter().any(|service| service.leader == address))
    }

    /// `None` once it is no longer listed.
    async fn record(&self) -> Result<Option<Record>, zklb_registry::Error> {
        let listed = self.folder.read().await?;
        let own = listed.entries().iter().find(|entry| entry.id == self.entry.id);
        Ok(own.map(|entry| entry.record.clone()))
    }

    async fn turns(&self, state: State) -> anyhow::Result<Record> {
        let address = &self.entry.record.address;
        let wait = async {
            loop {
                match self
                    .record()
                    .await?
                    .with_context(|| format!("{address} is no longer listed"))?
                {
                    record if record.state == state => return Ok(record),
                    _ => sleep(POLL).await,
                }
            }
        };
        let late = || {
            format!(
                "ZooKeeper has the change, but {address} has not obeyed; it may be stopping, frozen or dead"
            )
        };
        timeout(OBEYS_WITHIN, wait).await.with_context(late)?
    }

    /// Sits out an outage of ZooKeeper, as the drain itself does.
    async fn empties(&self, sessions: u32) -> anyhow::Result<()> {
        let address = &self.entry.record.address;
        let style =
            ProgressStyle::with_template("{wide_bar:.cyan} {pos}/{len} moved, {eta} to go")?;
        let bar = ProgressBar::new(sessions.into()).with_style(style.progress_chars("█▌ "));
        let bar = BARS.add(bar.with_finish(ProgressFinish::AndClear));
        let (mut left, mut said) = (sessions, (Instant::now(), sessions));
        let (mut progress_at, mut missing_since) = (Some(Instant::now()), None);
        while left > 0 {
            sleep(POLL).await;
            let before = left;
            left = match self.record().await {
                Ok(Some(record)) if record.state == State::Up => bail!("{address} was undrained"),
                Ok(Some(record)) => {
                    missing_since = None;
                    record.connections
                }
                Ok(None)
                    if missing_since.get_or_insert_with(Instant::now).elapsed()
                        < REGISTERS_WITHIN =>
                {
                    continue;
                }
                Ok(None) => bail!(
                    "{address} is no longer listed; it last had {}",
                    plural(left.into(), "session")
                ),
                Err(error) => {
                    warn!("{error}; still trying");
                    sleep(LINE_GAP).await;
                    continue;
                }
            };
            if left < before {
                progress_at = Some(Instant::now());
            } else if progress_at.take_if(|at| at.elapsed() >= STALLED_AFTER).is_some() {
                let cause = match is_framed(&self.entry.record) {
                    true => "their clients may know no other server with room",
                    false => {
                        "a plain stream stays until its client ends it, unless --protocol can ask that client to leave"
                    }
                };
                warn!("none of the last {left} has moved for {STALLED_AFTER:?}; {cause}");
            }
            bar.set_position(sessions.saturating_sub(left).into());
            if BARS.is_hidden() && said.0.elapsed() >= LINE_GAP && said.1 != left {
                say(format_args!("{} left", plural(left.into(), "session")))?;
                said = (Instant::now(), left);
            }
        }
        bar.finish_and_clear();
        Ok(say(format_args!("{address} is empty"))?)
    }
}
