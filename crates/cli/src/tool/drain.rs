//! `zklb drain` and `zklb undrain`.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use clap::builder::BoolishValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::{sleep, timeout};
use zklb_log::{plural, warn};
use zklb_registry::{
    Drain, DrainOrder, Entry, Folder, KeptOrder, Protocol, Record, Registry, Service, Snapshot,
    State,
};
use zklb_web::Survey;

use crate::config::sources::Sources;
use crate::config::values::{pace, time};
use crate::config::zookeeper::ServiceConfig;
use crate::process::signals;
use crate::process::terminal::{BARS, print_line};
use crate::tool::target::{Names, Target};

const POLL: Duration = Duration::from_millis(100);
const LINE_GAP: Duration = Duration::from_secs(1);
/// How long a server gets to publish its new state. A live one needs far less.
const STATE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a server may be unlisted. One whose session expired in an outage of ZooKeeper registers again within this.
const UNLISTED_GRACE: Duration = Duration::from_secs(3);
/// How long a drain makes no progress before a warning gives the likely cause.
const STALLED_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(
    after_help = "The order lasts until \"zklb undrain\", or without --keep until the server restarts."
)]
pub(crate) struct Flags {
    #[command(flatten)]
    sources: Sources,

    /// The connections to move in a second [default: the server's rebalancing rate]
    #[arg(long, env = "ZKLB_DRAIN_RATE", value_name = "N", value_parser = pace)]
    rate: Option<f64>,

    /// Keep draining across restarts, until "zklb undrain"
    #[arg(long, env = "ZKLB_DRAIN_KEEP", value_parser = BoolishValueParser::new())]
    keep: bool,

    /// Show progress until nothing runs on the server; Ctrl-C ends the wait, not the drain
    #[arg(long, env = "ZKLB_WAIT", value_parser = BoolishValueParser::new())]
    wait: bool,

    /// End --wait with status 1 after this long; the drain goes on [default: no limit]
    #[arg(long, env = "ZKLB_DRAIN_WAIT_TIMEOUT", value_name = "TIME", value_parser = time)]
    timeout: Option<Duration>,

    #[command(flatten)]
    argument: ServerArgument,
}

#[derive(Debug, clap::Args)]
pub(crate) struct ServerArgument {
    /// The server's host:port, that of the program behind it, or its id as "zklb status" shows it
    #[arg(value_parser = Target::parse)]
    server: Target,

    #[command(flatten)]
    service: ServiceConfig,
}

pub(crate) async fn drain(flags: Flags) -> anyhow::Result<()> {
    let Flags { sources, rate, keep, wait, timeout, argument } = flags;
    sources.refuse_if(!wait, &["timeout"], "needs --wait")?;
    argument
        .with_registry(async |target, registry| {
            let folder = Folder::new(registry);
            let listed = folder.read().await?;
            // An order kept for a mistyped address would seem to work, and hold no server back.
            let entry = target.find(&listed).await?.with_context(|| {
                let hint = if keep { ", and --keep too needs a listed one" } else { "" };
                target.not_found(registry.service().name()) + hint
            })?;
            let server = Server::new(registry, folder, entry)?;
            let address = &entry.record.address;
            ensure!(
                !server.is_elected().await?,
                "{address} is an active/standby leader; send it SIGTERM to hand over"
            );
            if keep {
                server.drain.keep(DrainOrder::new(rate), entry).await?;
                let service = registry.service().name();
                print_line(format_args!(
                    "the order is kept until \"zklb undrain --service {service} {address}\""
                ))?;
            } else {
                server.drain.order(DrainOrder::new(rate)).await?;
            }
            warn_of_shortage(entry, &listed);
            let record = server.wait_for_state(State::Draining).await?;
            let sessions = record.with_context(|| server.unlisted_message())?.unfinished();
            print_line(format_args!(
                "{address} is draining, with {}",
                plural(sessions, "session")
            ))?;
            if !wait {
                return Ok(());
            }
            tokio::select! {
                () = signals::stop()? => bail!("interrupted; {address} goes on draining"),
                outcome = server.wait_until_empty(sessions, timeout) => outcome,
            }
        })
        .await
}

pub(crate) async fn undrain(argument: ServerArgument) -> anyhow::Result<()> {
    argument
        .with_registry(async |target, registry| {
            let folder = Folder::new(registry);
            let (listed, kept) = tokio::try_join!(folder.read(), KeptOrder::list(registry))?;
            let entries = listed.entries();
            let is_unlisted =
                |order: &&KeptOrder| !entries.iter().any(|it| order.applies_to(&it.record));
            let unlisted = Vec::from_iter(kept.iter().filter(is_unlisted));
            let unlisted_names = unlisted.iter().copied().map(Names::from);
            let known = Vec::from_iter(entries.iter().map(Names::from).chain(unlisted_names));
            let index = target.position(&known).await?;
            let index = index.with_context(|| target.not_found(registry.service().name()))?;

            let address = known[index].address;
            let kept = match entries.get(index) {
                Some(entry) => kept.iter().filter(|it| it.applies_to(&entry.record)).collect(),
                None => vec![unlisted[index - entries.len()]],
            };
            for order in &kept {
                order.withdraw(registry).await?;
            }
            if !kept.is_empty() {
                print_line(format_args!("the kept order for {address} is withdrawn"))?;
            }
            let Some(entry) = entries.get(index) else { return Ok(()) };
            let server = Server::new(registry, folder, entry)?;
            if !server.drain.withdraw().await? && entry.record.state == State::Up {
                return Ok(print_line(format_args!("{address} was not draining"))?);
            }
            match server.wait_for_state(State::Up).await? {
                Some(_) => Ok(print_line(format_args!("{address} admits sessions again"))?),
                // The record was that of a server which had just stopped or died.
                None if !kept.is_empty() => Ok(()),
                None => bail!(server.unlisted_message()),
            }
        })
        .await
}

/// The registered server that a drain order is for.
struct Server {
    entry: Entry,
    folder: Folder,
    drain: Drain,
    service: Service,
}

impl ServerArgument {
    async fn with_registry(
        self,
        act: impl AsyncFnOnce(&Target, &Registry) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let registry = Registry::open(self.service.load()?);
        let outcome = act(&self.server, &registry).await;
        registry.close().await;
        outcome
    }
}

fn is_framed(record: &Record) -> bool {
    record.protocol == Protocol::Framed
}

/// Warns if the other servers cannot take all of this server's connections.
fn warn_of_shortage(Entry { id, record, .. }: &Entry, listed: &Snapshot) {
    let takes_over = |other: &&Entry| {
        other.id != *id
            && other.record.state == State::Up
            && is_framed(&other.record) == is_framed(record)
            && (other.record.loopback.is_none() || other.record.loopback == record.loopback)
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
    fn new(registry: &Registry, folder: Folder, entry: &Entry) -> anyhow::Result<Self> {
        let Record { address, revision, .. } = &entry.record;
        ensure!(*revision > 0, "{address} was not registered by zklb, and takes no orders");
        let drain = Drain::of(registry, &entry.id)?;
        let service = registry.service().clone();
        Ok(Self { entry: entry.clone(), folder, drain, service })
    }

    async fn is_elected(&self) -> anyhow::Result<bool> {
        let mut survey = Survey::of(self.service.clone());
        let services = survey.read().await;
        survey.close().await;
        let address = Some(self.entry.record.address.to_string());
        Ok(services?.iter().any(|service| service.leader == address))
    }

    /// The server's current record, or `None` if it is no longer listed.
    async fn record(&self) -> Result<Option<Record>, zklb_registry::Error> {
        let listed = self.folder.read().await?;
        let own = listed.entries().iter().find(|entry| entry.id == self.entry.id);
        Ok(own.map(|entry| entry.record.clone()))
    }

    fn unlisted_message(&self) -> String {
        format!("{} is no longer listed", self.entry.record.address)
    }

    /// Waits until the server publishes `state`, and returns that record. Returns `None` if it is unlisted instead.
    async fn wait_for_state(&self, state: State) -> anyhow::Result<Option<Record>> {
        let address = &self.entry.record.address;
        let wait = async {
            loop {
                match self.record().await? {
                    Some(record) if record.state != state => sleep(POLL).await,
                    record => return Ok(record),
                }
            }
        };
        let late = || {
            format!(
                "ZooKeeper has the change, but {address} has not obeyed; it may be stopping, frozen or dead"
            )
        };
        timeout(STATE_TIMEOUT, wait).await.with_context(late)?
    }

    async fn wait_until_empty(&self, mut left: u32, limit: Option<Duration>) -> anyhow::Result<()> {
        let Some(limit) = limit else { return self.follow_drain(&mut left).await };
        let outcome = timeout(limit, self.follow_drain(&mut left)).await;
        let address = &self.entry.record.address;
        let left = plural(left, "session");
        outcome.unwrap_or_else(|_| {
            bail!("{address} has {left} left after {limit:?}, and goes on draining")
        })
    }

    /// Waits until the server has no connections, and keeps their number in `left` meanwhile. The wait goes on through
    /// an outage of ZooKeeper, as the drain itself does.
    async fn follow_drain(&self, left: &mut u32) -> anyhow::Result<()> {
        let address = &self.entry.record.address;
        let sessions = *left;
        let style =
            ProgressStyle::with_template("{wide_bar:.cyan} {pos}/{len} moved, {eta} to go")?;
        let bar = ProgressBar::new(sessions.into()).with_style(style.progress_chars("█▌ "));
        let bar = BARS.add(bar.with_finish(ProgressFinish::AndClear));
        let mut last_printed = (Instant::now(), sessions);
        let mut progress_at = Some(Instant::now());
        let mut missing_since = None;
        while *left > 0 {
            sleep(POLL).await;
            let before = *left;
            let record = match self.record().await {
                Ok(Some(record)) if record.state == State::Up => bail!("{address} was undrained"),
                Ok(Some(record)) => {
                    missing_since = None;
                    record
                }
                Ok(None)
                    if missing_since.get_or_insert_with(Instant::now).elapsed()
                        < UNLISTED_GRACE =>
                {
                    continue;
                }
                Ok(None) => bail!(
                    "{address} is no longer listed; it last had {}",
                    plural(before, "session")
                ),
                Err(error) => {
                    warn!("{error}; still trying");
                    sleep(LINE_GAP).await;
                    continue;
                }
            };
            let now = record.unfinished();
            *left = now;
            if now < before {
                progress_at = Some(Instant::now());
            } else if progress_at.take_if(|at| at.elapsed() >= STALLED_AFTER).is_some() {
                let cause = match is_framed(&record) {
                    _ if record.finishing >= now => "what runs on them has yet to end",
                    true => "their clients may know no other server with room",
                    false => {
                        "a plain stream stays until its client ends it, unless it is asked to leave; give --protocol to the forwarder, \
                         or to the listeners of an observed program"
                    }
                };
                warn!("none of the last {now} has moved for {STALLED_AFTER:?}; {cause}");
            }
            bar.set_position(sessions.saturating_sub(now).into());
            if BARS.is_hidden() && last_printed.0.elapsed() >= LINE_GAP && last_printed.1 != now {
                print_line(format_args!("{} left", plural(now, "session")))?;
                last_printed = (Instant::now(), now);
            }
        }
        bar.finish_and_clear();
        Ok(print_line(format_args!("{address} is empty"))?)
    }
}
