//! `zklb status`: the cluster in a terminal, or for a script.

mod table;

use std::convert::Infallible;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use clap::builder::BoolishValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use tokio::time::{sleep, timeout};
use zklb_log::warn;
use zklb_registry::{KeyName, Keys, Registry};
use zklb_web::{ServiceStatus, Survey};

use crate::config::shared::Output;
use crate::config::sources::Sources;
use crate::config::zookeeper::ServiceConfig;
use crate::process::signals;
use crate::process::terminal::{BARS, json_line, print_line};

/// How long `--watch` waits between reads.
const WATCH_PERIOD: Duration = Duration::from_millis(250);

/// If a read takes longer than this, a watch shows how old its view is.
const OVERDUE: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Without --json it shows every service, unless --service names one. With --json it prints only --service, \
    and under --watch prints it again at each change."
)]
pub(crate) struct Flags {
    #[command(flatten)]
    sources: Sources,

    /// Keep the view up to date until Ctrl-C
    #[arg(long, env = "ZKLB_STATUS_WATCH", value_parser = BoolishValueParser::new())]
    watch: bool,

    #[command(flatten)]
    output: Output,

    /// Show every service; with --json, one line for each
    #[arg(long, env = "ZKLB_ALL", value_parser = BoolishValueParser::new())]
    all: bool,

    /// Print only the address of the server that owns this key of --service, and fail if none does
    #[arg(long, env = "ZKLB_OWNER_OF", value_name = "KEY")]
    owner_of: Option<KeyName>,

    #[command(flatten)]
    service: ServiceConfig,
}

pub(crate) fn survey(service: ServiceConfig, all: bool) -> anyhow::Result<Survey> {
    Ok(if all { Survey::all } else { Survey::of }(service.load()?))
}

pub(crate) async fn run(
    Flags { sources, watch, output, all, owner_of, service }: Flags,
) -> anyhow::Result<()> {
    let json = output.json;
    sources.forbid_both("all", "service")?;
    if let Some(key) = owner_of {
        sources.refuse_if(true, &["watch", "all"], "does not go with --owner-of")?;
        return show_owner(&key, &service, json).await;
    }
    let all = all && !sources.is_explicit("service") || !json && !sources.is_set("service");
    let mut survey = survey(service, all)?;
    let outcome = if watch {
        tokio::select! {
            () = signals::stop()? => Ok(()),
            Err(error) = follow(&mut survey, json) => Err(error),
        }
    } else {
        show_once(&mut survey, json, !all && sources.is_set("service")).await
    };
    survey.close().await;
    outcome
}

async fn show_owner(key: &KeyName, service: &ServiceConfig, json: bool) -> anyhow::Result<()> {
    let registry = Registry::open(service.load()?);
    let owner = Keys::new(&registry).owner_of(key).await;
    registry.close().await;
    let service = registry.service().name();
    let owner =
        owner?.with_context(|| format!("no server of {service:?} owns the key {key}"))?.to_string();
    Ok(print_line(if json {
        json_line(&json!({"key": key.as_str(), "owner": owner}))?
    } else {
        owner
    })?)
}

/// A service that `is_named` by the user must exist, so that a typing mistake does not pass for an empty service.
async fn show_once(survey: &mut Survey, json: bool, is_named: bool) -> anyhow::Result<()> {
    let services = survey.read().await?;
    if let ([service], true) = (&services[..], is_named)
        && service.is_blank()
        && let Some(others) = survey.others_if_unknown().await?
    {
        let name = &service.service;
        match others.is_empty() {
            true => {
                bail!("there is no service {name:?}, nor any other; check --zk and --registry-path")
            }
            false => bail!("there is no service {name:?}; the services are {others}"),
        }
    }
    print_changes(&[], &services, json)?;
    let unread = services.iter().filter(|service| service.error.is_some()).count();
    ensure!(unread == 0, "{unread} of the services could not be read in full");
    Ok(())
}

fn print_changes(old: &[ServiceStatus], new: &[ServiceStatus], json: bool) -> anyhow::Result<()> {
    if !json {
        return Ok(print_line(table::render(new)?)?);
    }
    for service in new.iter().filter(|service| !old.contains(service)) {
        print_line(json_line(service)?)?;
    }
    Ok(())
}

/// Redraws in place on a terminal, and otherwise prints each change.
async fn follow(survey: &mut Survey, json: bool) -> anyhow::Result<Infallible> {
    let screen = (!json && !BARS.is_hidden())
        .then(|| BARS.add(ProgressBar::no_length().with_finish(ProgressFinish::Abandon)));
    let style = ProgressStyle::with_template("{prefix:.yellow}{msg}")?;
    screen.iter().for_each(|screen| screen.set_style(style.clone()));

    let mut shown = None::<Vec<_>>;
    let mut read_at = Instant::now();
    let mut reported = None;
    loop {
        let mut read = pin!(survey.read());
        let outcome = loop {
            if let Ok(outcome) = timeout(OVERDUE, &mut read).await {
                break outcome;
            }
            if let (Some(screen), Some(_)) = (&screen, &shown) {
                let age = read_at.elapsed().as_secs();
                screen.set_prefix(format!("ZooKeeper is away; this is {age} s old\n"));
            }
        };
        match outcome {
            Ok(services) => {
                if let Some(screen) = &screen {
                    screen.set_prefix("");
                    screen.set_message(table::render(&services)?);
                } else if shown.as_ref() != Some(&services) {
                    print_changes(shown.as_deref().unwrap_or_default(), &services, json)?;
                }
                shown = Some(services);
                read_at = Instant::now();
                reported = None;
            }
            Err(error) if reported.as_ref() != Some(&error) => {
                warn!("{}; still trying", reported.insert(error));
            }
            Err(_) => {}
        }
        sleep(WATCH_PERIOD).await;
    }
}
