//! `zklb pause`: holds a database's transactions while a command runs, such as a switchover.

use std::ffi::OsString;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::builder::BoolishValueParser;
use futures_util::FutureExt;
use humantime::format_duration;
use tokio::time::{Instant, sleep, timeout_at};
use zklb_log::{plural, warn};
use zklb_registry::{
    Address, Folder, Leadership, ListenerRecord, Listeners, Pause, PauseOrder, PauseReport, Pauses,
    Record, Registry, Replication, State,
};

use crate::config::values::time_in;
use crate::config::zookeeper::ServiceConfig;
use crate::process::signals;
use crate::process::terminal::{excerpt, print_line};
use crate::tool::command::{self, Running};

/// How often ZooKeeper is asked how far the listeners and the observers have come. Every client waits meanwhile.
const POLL: Duration = Duration::from_millis(10);
const LIMITS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_hours(1);
/// The most characters of a listener's name that are shown.
const MAX_NAME: usize = 128;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The command finds the primary's host:port in ZKLB_SERVER, and its host in ZKLB_HOST. For \
    example:\n\n  zklb pause --service db --new-primary -- patronictl switchover --force"
)]
pub(crate) struct Flags {
    /// How long open transactions may take to end, and the replicas to catch up; after that the command is not run
    #[arg(long, env = "ZKLB_PAUSE_WAIT", value_name = "TIME", default_value = "5s", value_parser = time_in(LIMITS))]
    wait: Duration,

    /// How long clients are held in all; after that they resume, even if the command has not ended
    #[arg(long, env = "ZKLB_PAUSE_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = time_in(LIMITS))]
    timeout: Duration,

    /// Resume only once another server is the primary, for a command that returns before its switchover is done
    #[arg(long, env = "ZKLB_PAUSE_NEW_PRIMARY", value_parser = BoolishValueParser::new())]
    new_primary: bool,

    /// The command to run here, once no transaction is open
    #[arg(last = true, required = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    service: ServiceConfig,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    command::check(&flags.command)?;
    let mut stop = pin!(signals::stop()?.fuse());
    let registry = Registry::open(flags.service.load()?);
    let mut running = None;
    let outcome = tokio::select! {
        outcome = pause(&flags, &registry, &mut running) => outcome,
        () = &mut stop => Err(anyhow!("interrupted; the listeners resume")),
    };
    // The order ends with the session.
    registry.close().await;
    // A switchover that is cut short is worse than a late one, so only an interruption stops the command.
    if let Some(running) = running {
        let is_interrupted = futures_util::future::FusedFuture::is_terminated(&stop);
        if !is_interrupted {
            warn!("the listeners have resumed, and the command is still running");
        }
        let cut_short = async {
            if !is_interrupted {
                stop.await;
            }
            anyhow!("interrupted")
        };
        let _ = running.finish(cut_short).await;
    }
    outcome
}

/// The command is left in `running` until it has ended.
async fn pause(
    flags: &Flags,
    registry: &Registry,
    running: &mut Option<Running>,
) -> anyhow::Result<()> {
    let service = registry.service().name();
    let folder = Folder::new(registry);
    let pauses = Pauses::new(registry);
    let old = primary_before(registry, &folder).await?;
    refuse_other_listeners(registry, &pauses).await?;

    let number = new_number();
    let order = PauseOrder { number, limit_ms: flags.timeout.as_millis() as u64, check: None };
    let began = Instant::now();
    let deadline = began + flags.timeout;
    let pause = pauses.begin(order).await?;
    let pause = pause.with_context(|| {
        format!(
            "another pause of {service:?} is under way; that of a killed tool ends with its session"
        )
    })?;
    let ready_by = deadline.min(began + flags.wait);
    let reports = confirmations(&pauses, number, ready_by).await?;
    replicas_caught_up(&folder, ask_for_check(&pause).await?, ready_by).await?;
    print_line(format_args!(
        "paused {} in {:.0?}",
        plural(reports.len(), "listener"),
        began.elapsed()
    ))?;
    match reports.iter().map(|it| u64::from(it.pinned)).sum() {
        0 => {}
        pinned => warn!(
            "{} cannot move, and would end with a change of server; \"zklb connections\" says why",
            plural::<u64>(pinned, "connection")
        ),
    }

    let mut variables = vec![("ZKLB_SERVICE", service.to_owned())];
    variables.extend(old.iter().flat_map(|old| {
        [("ZKLB_SERVER", old.to_string()), ("ZKLB_HOST", old.host().as_str().into())]
    }));
    let limit = format_duration(flags.timeout);
    let command =
        running.insert(command::spawn(&flags.command, &variables, true).context("the command")?);
    let ran = timeout_at(deadline, command.wait()).await;
    let ran = ran
        .map_err(|_| anyhow!("the --timeout of {limit} has passed before the command has ended"))?
        .context("the command");
    *running = None;

    let check = ask_for_check(&pause).await?;
    let replaced = old.as_ref().filter(|_| flags.new_primary && ran.is_ok());
    let primary = timeout_at(deadline, primary_after(&folder, check, replaced)).await;
    let wanted = if replaced.is_some() { "new primary" } else { "primary" };
    ran?;
    let primary = primary.map_err(|_| {
        anyhow!("{service:?} has no {wanted} after the --timeout of {limit}; the listeners resume")
    })??;
    Ok(print_line(format_args!(
        "resuming after {:.2?}, with {primary} as the primary",
        began.elapsed()
    ))?)
}

/// The primary, if there is one. It fails for a service that is no database.
async fn primary_before(registry: &Registry, folder: &Folder) -> anyhow::Result<Option<Address>> {
    let listed = folder.read().await?;
    let records = || listed.entries().iter().map(|entry| &entry.record);
    let service = registry.service().name();
    if records().all(|record| record.replication.is_none()) {
        match registry.others_if_unknown().await?.filter(|others| !others.is_empty()) {
            Some(others) => bail!("there is no service {service:?}; the services are {others}"),
            None => bail!(
                "no server of {service:?} has published a role; each needs an observer with --protocol postgres or redis, whose check passes (see \"zklb status\")"
            ),
        }
    }
    Ok(Leadership::among(records(), None).primary().map(|it| it.address.clone()))
}

/// Fails, before any client is held, if a listener would never confirm.
async fn refuse_other_listeners(registry: &Registry, pauses: &Pauses) -> anyhow::Result<()> {
    let listeners = Listeners::new(registry);
    let (listeners, reports) = tokio::try_join!(listeners.read(), pauses.reports())?;
    let can_pause = |ListenerRecord { host, listen, .. }: &ListenerRecord| {
        reports
            .iter()
            .any(|it| host.as_ref() == Some(&it.host) && it.listen.parse().ok() == *listen)
    };
    let Some(ListenerRecord { host, listen, .. }) = listeners.iter().find(|it| !can_pause(it))
    else {
        return Ok(());
    };
    let listen = listen.as_ref().map_or("a connector".into(), |it| format!("the listener on {it}"));
    let host = excerpt(host.as_deref().unwrap_or("an unknown host"), MAX_NAME);
    bail!(
        "{listen} of {host} cannot pause, since it lacks --protocol postgres or redis; the command was not run"
    )
}

/// Waits until every listener has confirmed the order with this `number`.
async fn confirmations(
    pauses: &Pauses,
    number: u64,
    deadline: Instant,
) -> anyhow::Result<Vec<PauseReport>> {
    let mut late = vec!["ZooKeeper has not answered".to_owned()];
    while let Ok(reports) = timeout_at(deadline, pauses.reports()).await
        && Instant::now() < deadline
    {
        let reports = reports?;
        late = Vec::from_iter(reports.iter().filter_map(|report| why_late(report, number)));
        if late.is_empty() {
            return Ok(reports);
        }
        sleep(POLL).await;
    }
    bail!("gave up without running the command: {}", late.join("; "))
}

fn why_late(report: &PauseReport, number: u64) -> Option<String> {
    let name = excerpt(&format!("the listener on {} of {}", report.listen, report.host), MAX_NAME);
    match report.busy {
        _ if report.number != Some(number) => Some(format!("{name} has not answered")),
        0 => None,
        busy => Some(format!("{name} still has {}", plural(busy, "open transaction"))),
    }
}

/// JSON's readers keep 53 bits.
fn new_number() -> u64 {
    fastrand::u64(1..1 << 53)
}

/// Has every server checked anew, and returns the number by which its record says so.
async fn ask_for_check(pause: &Pause<'_>) -> anyhow::Result<u64> {
    let number = new_number();
    ensure!(
        pause.ask_for_check(number).await?,
        "the pause has ended early, with this tool's ZooKeeper session"
    );
    Ok(number)
}

/// What `record` says of its database, if that is from the `check` with this number.
fn checked(record: &Record, check: u64) -> Option<&Replication> {
    record.replication.as_ref().filter(|it| it.checked_after == Some(check))
}

/// Waits until each replica that is in use has all that the primary had at `check`. A replica that is promoted sooner
/// loses the last writes before the pause.
async fn replicas_caught_up(folder: &Folder, check: u64, deadline: Instant) -> anyhow::Result<()> {
    let mut goal = None;
    loop {
        let listed = folder.read().await?;
        let records = || listed.entries().iter().map(|entry| &entry.record);
        let Some(primary) = Leadership::among(records(), None).primary() else { return Ok(()) };
        goal = goal.or(checked(primary, check).map(|it| it.position.offset));
        let is_behind = |record: &&Record| {
            record.state != State::Down
                && record.replication.as_ref().is_some_and(|it| {
                    !it.is_primary()
                        && !it.is_lagging
                        && goal.is_none_or(|goal| it.position.offset < goal)
                })
        };
        let Some(Record { address, .. }) = records().find(is_behind) else { return Ok(()) };
        if Instant::now() >= deadline {
            match goal {
                Some(_) => bail!(
                    "gave up without running the command: the replica {address} has not caught up"
                ),
                None => bail!(
                    "gave up without running the command: the observer of {} has made no check",
                    primary.address
                ),
            }
        }
        sleep(POLL).await;
    }
}

/// Waits for a primary that has passed the `check` with this number, and is not the `old` one.
async fn primary_after(
    folder: &Folder,
    check: u64,
    old: Option<&Address>,
) -> anyhow::Result<Address> {
    loop {
        let listed = folder.read().await?;
        let primary =
            Leadership::among(listed.entries().iter().map(|entry| &entry.record), None).primary();
        if let Some(primary) =
            primary.filter(|it| checked(it, check).is_some() && Some(&it.address) != old)
        {
            return Ok(primary.address.clone());
        }
        sleep(POLL).await;
    }
}
