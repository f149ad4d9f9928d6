//! `zklb drain` and `zklb undrain`.

pub(super) mod capacity;
mod progress;
pub(super) mod server;

use std::time::Duration;

use anyhow::{Context, bail};
use clap::builder::BoolishValueParser;
use futures_util::future::try_join_all;
use zklb_lock::Locks;
use zklb_log::plural;
use zklb_registry::{DrainOrder, Folder, KeptOrder, Record, Registry, State};

use self::server::{Server, Terms};
use crate::config::sources::Sources;
use crate::config::values::{pace, time};
use crate::config::zookeeper::ServiceConfig;
use crate::process::signals;
use crate::process::terminal::print_line;
use crate::tool::target::{Names, Target};

#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(
    after_help = "The order lasts until \"zklb undrain\", or without --keep until the server restarts."
)]
pub(crate) struct Flags {
    #[command(flatten)]
    argument: ServerArgument,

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

    /// Drain it even if no other server of its service is up
    #[arg(long, env = "ZKLB_DRAIN_FORCE", value_parser = BoolishValueParser::new())]
    force: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct ServerArgument {
    #[command(flatten)]
    sources: Sources,

    /// The server's host:port, that of the program behind it, or its id as "zklb status" shows it; without --service it may be of any service
    #[arg(value_parser = Target::parse)]
    server: Target,

    #[command(flatten)]
    service: ServiceConfig,
}

pub(crate) async fn drain(flags: Flags) -> anyhow::Result<()> {
    let Flags { argument, rate, keep, wait, timeout, force } = flags;
    argument.sources.refuse_if(!wait, &["timeout"], "needs --wait")?;
    argument
        .with_registry(async |target, registry| {
            let listed = Folder::new(registry).read().await?;
            // An order kept for a mistyped address would seem to work, and hold no server back.
            let entry = target.find(&listed).await?.with_context(|| {
                let hint = if keep { ", and --keep too needs a listed one" } else { "" };
                target.not_found(registry.service().name()) + hint
            })?;
            let server = Server::listed(registry, entry)?;
            server.refuse_if_elected().await?;
            let locks = Locks::open(registry.service().zookeeper().clone());
            let record = server.drain(DrainOrder::new(rate), Terms { keep, force }, &locks).await;
            locks.close().await;
            let record = record?;
            let address = server.address();
            if keep {
                let service = registry.service().name();
                print_line(format_args!(
                    "the order is kept until \"zklb undrain --service {service} {address}\""
                ))?;
            }
            let mut left = record.unfinished();
            print_line(format_args!("{address} is draining, with {}", plural(left, "session")))?;
            if !wait {
                return Ok(());
            }
            let emptied = tokio::time::timeout(
                timeout.unwrap_or(Duration::MAX),
                server.wait_until_empty(record, &mut left),
            );
            let outcome = tokio::select! {
                () = signals::stop()? => bail!("interrupted; {address} goes on draining"),
                outcome = emptied => outcome,
            };
            outcome.unwrap_or_else(|_| {
                let limit = timeout.unwrap_or_default();
                bail!(
                    "{address} has {} left after {limit:?}, and goes on draining",
                    plural(left, "session")
                )
            })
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
            let server = Server::listed(registry, entry)?;
            if !server.withdraw_ordinary_order().await? && !entry.record.is_draining() {
                return Ok(print_line(format_args!("{address} was not draining"))?);
            }
            match server.wait_until_draining_is(false).await? {
                Some(Record { state: State::Down, .. }) => Ok(print_line(format_args!(
                    "{address} is down, and admits sessions again once it is up"
                ))?),
                Some(_) => Ok(print_line(format_args!("{address} admits sessions again"))?),
                // The record was that of a server which had just stopped or died.
                None if !kept.is_empty() => Ok(()),
                None => bail!("{address} is no longer listed"),
            }
        })
        .await
}

impl ServerArgument {
    async fn with_registry(
        self,
        act: impl AsyncFnOnce(&Target, &Registry) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let registry = Registry::open(self.service.load()?);
        let outcome = async {
            let service = match self.sources.is_set("service") {
                true => registry.clone(),
                false => service_of(&self.server, &registry).await?,
            };
            act(&self.server, &service).await
        };
        let outcome = outcome.await;
        registry.close().await;
        outcome
    }
}

/// The service that has `target` among its servers or its kept orders. The `default` one is tried first.
async fn service_of(target: &Target, default: &Registry) -> anyhow::Result<Registry> {
    let has_target = async |registry: &Registry| {
        let folder = Folder::new(registry);
        // A service that cannot be read cannot be drained either.
        let Ok((listed, kept)) = tokio::try_join!(folder.read(), KeptOrder::list(registry)) else {
            return Ok(false);
        };
        let kept = Vec::from_iter(kept.iter().map(Names::from));
        anyhow::Ok(target.find(&listed).await?.is_some() || target.position(&kept).await?.is_some())
    };
    let services = default.services().await?;
    if has_target(default).await? {
        return Ok(default.clone());
    }
    let found = try_join_all(services.iter().map(has_target)).await?;
    let mut found =
        Vec::from_iter(services.into_iter().zip(found).filter_map(|(it, has)| has.then_some(it)));
    if found.len() > 1 {
        let names = Vec::from_iter(found.iter().map(|it| format!("{:?}", it.service().name())));
        bail!("{target} is a server of {}; choose one with --service", names.join(" and of "));
    }
    found.pop().with_context(|| {
        format!("{target} is not a server of any service; \"zklb status\" lists them")
    })
}
