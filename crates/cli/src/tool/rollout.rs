//! `zklb rollout`: a rolling deploy of one service.
//!
//! The [`plan`] says which servers there are, and in which order. Each then goes through its [`turn`]. No turn begins
//! after one has failed, and the turns that are under way go on to their end.

mod plan;
mod turn;

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use clap::builder::BoolishValueParser;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio_util::sync::CancellationToken;
use zklb_lock::{Guard, Locks};
use zklb_log::{plural, warn};
use zklb_registry::{Address, Registry};

use self::plan::Plan;
use self::turn::{Failure, Rollout};
use crate::config::sources::Sources;
use crate::config::values::{positive, time};
use crate::config::zookeeper::ServiceConfig;
use crate::process::signals;
use crate::process::terminal::print_line;
use crate::tool::command;
use crate::tool::target::Target;
use crate::tool::wrapper::held_by;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The command finds the server's host:port in ZKLB_SERVER, its host in ZKLB_HOST, and its \
    program's host:port in ZKLB_PROGRAM. It must not return before the old program has stopped. For example:\n\n  \
    zklb rollout --service api -- sh -c 'ssh \"$ZKLB_HOST\" sudo systemctl restart api'"
)]
pub(crate) struct Flags {
    #[command(flatten)]
    sources: Sources,

    /// Only these servers, each named as for "zklb drain" [default: all]
    #[arg(value_parser = Target::parse)]
    servers: Vec<Target>,

    /// How many servers may be out of service at once
    #[arg(long, env = "ZKLB_ROLLOUT_PARALLEL", value_name = "N", default_value = "1", value_parser = positive)]
    parallel: NonZeroU32,

    /// How long one server may take, from its drain until it is healthy
    #[arg(long, env = "ZKLB_ROLLOUT_TIMEOUT", value_name = "TIME", default_value = "10m", value_parser = time)]
    timeout: Duration,

    /// Go on even if that leaves no server up, and wait only 10s for clients that cannot leave it or a program that is
    /// down
    #[arg(long, env = "ZKLB_ROLLOUT_FORCE", value_parser = BoolishValueParser::new())]
    force: bool,

    /// The command to run here for each server, once that is empty
    #[arg(last = true, required = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    service: ServiceConfig,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    command::check(&flags.command)?;
    let stop = signals::stop()?;
    let service = flags.service.load()?;
    let locks = Locks::open(service.zookeeper().clone());
    let registry = Registry::open(service);
    let outcome = lock_and_deploy(&flags, &registry, &locks, stop).await;
    tokio::join!(locks.close(), registry.close());
    outcome
}

async fn lock_and_deploy(
    flags: &Flags,
    registry: &Registry,
    locks: &Locks,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let mut stop = pin!(stop.fuse());
    let prepare = async {
        // The plan is made first too, so that a mistyped service is named as such, and gets no znodes.
        Plan::read(registry, &flags.servers).await?;
        let path = registry.rollout_lock_path();
        let Some(guard) = locks.mutex(&path)?.try_lock().await? else {
            let holders = held_by(locks, &path).await;
            bail!(
                "another rollout of {:?} is under way: its lock is taken{holders}; that of a killed one ends with its session",
                registry.service().name()
            );
        };
        Ok((guard, Plan::read(registry, &flags.servers).await?))
    };
    let (guard, plan) = tokio::select! {
        prepared = prepare => prepared?,
        () = &mut stop => bail!("interrupted before any server was touched"),
    };
    plan.skipped.iter().for_each(|server| warn!("skipping {server}"));
    let interrupted = CancellationToken::new();
    let rollout = Rollout { flags, registry, locks, guard: &guard, interrupted: &interrupted };
    let mut deployment = pin!(deploy(&rollout, &plan, &guard));
    tokio::select! {
        outcome = &mut deployment => return outcome,
        () = stop => interrupted.cancel(),
    }
    deployment.await
}

async fn deploy(rollout: &Rollout<'_>, plan: &Plan, guard: &Guard) -> anyhow::Result<()> {
    let Flags { parallel, force, .. } = *rollout.flags;
    let at_once = plan.at_once(parallel, force);
    let service = rollout.registry.service().name();
    print_line(format_args!(
        "deploying {} of {service:?}, {at_once} at a time",
        plural(plan.steps.len(), "server")
    ))?;

    let mut waiting = plan.steps.iter().enumerate().peekable();
    let mut running = FuturesUnordered::new();
    let mut failures = Vec::new();
    loop {
        let may_begin =
            failures.is_empty() && !rollout.interrupted.is_cancelled() && guard.is_held();
        if let Some((index, step)) = waiting.next_if(|_| may_begin && running.len() < at_once) {
            let position = format!("[{}/{}]", index + 1, plan.steps.len());
            running.push(rollout.take_turn(step, position));
        } else if let Some(outcome) = running.next().await {
            failures.extend(outcome.err());
        } else {
            break;
        }
    }
    let untouched = Vec::from_iter(waiting.map(|(_, step)| &step.names.address));
    if failures.is_empty() && untouched.is_empty() {
        return Ok(print_line(format_args!("deployed {}", plural(plan.steps.len(), "server")))?);
    }
    let cause = if rollout.interrupted.is_cancelled() {
        "interrupted"
    } else {
        "the rollout's lock was lost"
    };
    let report = report(rollout.flags, service, cause, &failures, &untouched);
    Err(anyhow!(report)).context("the rollout has stopped")
}

/// Says what has gone wrong, and how to go on. `cause` is used only if no server has failed.
fn report(
    Flags { sources, command, .. }: &Flags,
    service: &str,
    cause: &str,
    failures: &[Failure],
    untouched: &[&Address],
) -> String {
    let mut lines = Vec::from_iter(failures.iter().map(|it| format!("{:#}", it.error)));
    if lines.is_empty() {
        lines.push(cause.into());
    }
    let flags = |others: &[&str]| {
        let is_wanted = |it: &str| {
            it.starts_with("zk")
                || ["session-timeout", "registry-path"].contains(&it)
                || others.contains(&it)
        };
        let words =
            [vec!["--service".into(), service.into()], sources.typed_flags(is_wanted)].concat();
        Vec::from_iter(words.iter().map(|word| shell_word(word))).join(" ")
    };
    for Failure { address, .. } in failures.iter().filter(|it| it.is_drained) {
        let server = shell_word(&address.to_string());
        lines.push(format!(
            "{address} stays drained. To put it back as it is: zklb undrain {} {server}",
            flags(&[])
        ));
    }
    let rest = failures.iter().map(|it| &it.address).chain(untouched.iter().copied());
    let rest = Vec::from_iter(rest.map(|address| shell_word(&address.to_string())));
    lines.push(format!(
        "To go on from here: zklb rollout {} {} -- {}",
        flags(&["parallel", "timeout", "force"]),
        rest.join(" "),
        Vec::from_iter(command.iter().map(|word| shell_word(&word.to_string_lossy()))).join(" ")
    ));
    lines.join("\n")
}

/// Quotes `text` if a shell would not take it as it is.
fn shell_word(text: &str) -> String {
    shlex::try_quote(text).map_or_else(|_| format!("{text:?}"), Into::into)
}
