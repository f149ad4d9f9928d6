//! A run: phases of faults, each followed by a snapshot.
#![allow(clippy::print_stdout)]

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::check::is_settled;
use crate::history::{Event, Recorder};
use crate::members::{HEAL_WITHIN, POLL_INTERVAL, Role, SETTLE_WITHIN};
use crate::processes::cluster::Cluster;
use crate::schedule::{Targets, TimedFault, phases, steps};

/// Runs a cluster under the faults of `seed`, and leaves its history and logs in `folder`.
pub(crate) async fn run(
    folder: &Path,
    seed: u64,
    duration: Duration,
    secure: bool,
) -> anyhow::Result<()> {
    let mut cluster = Cluster::build(secure).await?;
    let history = Recorder::open(folder)?;
    start_members(&mut cluster, folder).await?;
    if let Err(error) = run_phases(&mut cluster, &history, seed, duration).await {
        history.record(Event::Crashed(format!("{error:#}")))?;
    }
    Ok(())
}

/// Starts the clients once the servers are listed, because every wait of theirs counts as a stall.
async fn start_members(cluster: &mut Cluster, folder: &Path) -> anyhow::Result<()> {
    let workers = Role::WORKERS.into_iter().flat_map(Role::members);
    let (clients, others): (Vec<_>, Vec<_>) = workers.partition(|worker| worker.0.sessions() > 0);
    others.into_iter().try_for_each(|worker| cluster.start_worker(worker, folder))?;
    let listed = async {
        while !cluster
            .snapshot(0.0, &mut None)
            .await
            .is_ok_and(|snapshot| snapshot.lists_every_server())
        {
            sleep(POLL_INTERVAL).await;
        }
    };
    timeout(SETTLE_WITHIN, listed).await.context("the servers do not register")?;
    cluster.prepare_agents().await?;
    clients.into_iter().try_for_each(|worker| cluster.start_worker(worker, folder))
}

async fn run_phases(
    cluster: &mut Cluster,
    history: &Recorder,
    seed: u64,
    duration: Duration,
) -> anyhow::Result<()> {
    settle(cluster, history).await?;
    let began = Instant::now();
    for faults in phases(seed, Targets::ALL).take_while(|_| began.elapsed() < duration) {
        let names = Vec::from_iter(faults.iter().map(|timed| timed.fault.to_string()));
        println!("{:5} s  {}", began.elapsed().as_secs(), names.join(", "));
        run_phase(cluster, history, &faults).await?;
        settle(cluster, history).await?;
    }
    cluster.stop_clients().await;
    Ok(())
}

async fn run_phase(
    cluster: &mut Cluster,
    history: &Recorder,
    faults: &[TimedFault],
) -> anyhow::Result<()> {
    let began = Instant::now();
    for (time, fault, begins) in steps(faults) {
        sleep_until(began + time).await;
        if begins {
            history.record(Event::Injected(fault))?;
            cluster.inject(fault).await?;
        } else {
            let healed = timeout(HEAL_WITHIN, cluster.heal(fault)).await;
            healed.with_context(|| format!("{fault} does not heal"))??;
            history.record(Event::Healed(fault))?;
        }
    }
    Ok(())
}

async fn settle(cluster: &mut Cluster, history: &Recorder) -> anyhow::Result<()> {
    let began = Instant::now();
    let mut first_count = None;
    loop {
        sleep(POLL_INTERVAL).await;
        cluster.check_all_running()?;
        let snapshot = cluster.snapshot(began.elapsed().as_secs_f64(), &mut first_count).await;
        if snapshot.as_ref().is_ok_and(is_settled) || began.elapsed() > SETTLE_WITHIN {
            return Ok(history.record(Event::Snapshot(snapshot.context("no snapshot")?))?);
        }
    }
}
