//! A run: episodes of faults, each followed by a census.
#![allow(clippy::print_stdout)]

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::cast::{BETWEEN_LOOKS, HEAL_WITHIN, Role, SETTLE_WITHIN};
use crate::check::is_settled;
use crate::history::{Event, Recorder};
use crate::processes::stage::Stage;
use crate::schedule::{Cue, Victims, episodes, steps};

/// Runs a cluster under the faults of `seed`, and leaves its history and logs in `folder`.
pub(crate) async fn conduct(
    folder: &Path,
    seed: u64,
    duration: Duration,
    secure: bool,
) -> anyhow::Result<()> {
    let mut stage = Stage::build(secure).await?;
    let history = Recorder::open(folder)?;
    assemble(&mut stage, folder).await?;
    if let Err(error) = perform(&mut stage, &history, seed, duration).await {
        history.record(Event::Crashed(format!("{error:#}")))?;
    }
    Ok(())
}

/// Starts the clients once the servers are listed, because every wait of theirs counts as a stall.
async fn assemble(stage: &mut Stage, folder: &Path) -> anyhow::Result<()> {
    let actors = Role::ACTORS.into_iter().flat_map(Role::members);
    let (clients, others): (Vec<_>, Vec<_>) = actors.partition(|actor| actor.0.sessions() > 0);
    others.into_iter().try_for_each(|actor| stage.enter(actor, folder))?;
    let listed = async {
        while !stage.census(0.0, &mut None).await.is_ok_and(|census| census.lists_every_server()) {
            sleep(BETWEEN_LOOKS).await;
        }
    };
    timeout(SETTLE_WITHIN, listed).await.context("the servers do not register")?;
    clients.into_iter().try_for_each(|actor| stage.enter(actor, folder))
}

async fn perform(
    stage: &mut Stage,
    history: &Recorder,
    seed: u64,
    duration: Duration,
) -> anyhow::Result<()> {
    settle(stage, history).await?;
    let began = Instant::now();
    for cues in episodes(seed, Victims::ALL).take_while(|_| began.elapsed() < duration) {
        let faults = Vec::from_iter(cues.iter().map(|cue| cue.fault.to_string()));
        println!("{:5} s  {}", began.elapsed().as_secs(), faults.join(", "));
        play(stage, history, &cues).await?;
        settle(stage, history).await?;
    }
    stage.dismiss_clients().await;
    Ok(())
}

async fn play(stage: &mut Stage, history: &Recorder, cues: &[Cue]) -> anyhow::Result<()> {
    let began = Instant::now();
    for (time, fault, begins) in steps(cues) {
        sleep_until(began + time).await;
        if begins {
            history.record(Event::Struck(fault))?;
            stage.strike(fault)?;
        } else {
            let healed = timeout(HEAL_WITHIN, stage.heal(fault)).await;
            healed.with_context(|| format!("{fault} does not heal"))??;
            history.record(Event::Healed(fault))?;
        }
    }
    Ok(())
}

async fn settle(stage: &mut Stage, history: &Recorder) -> anyhow::Result<()> {
    let began = Instant::now();
    let mut first_count = None;
    loop {
        sleep(BETWEEN_LOOKS).await;
        stage.call_the_roll()?;
        let census = stage.census(began.elapsed().as_secs_f64(), &mut first_count).await;
        if census.as_ref().is_ok_and(is_settled) || began.elapsed() > SETTLE_WITHIN {
            return Ok(history.record(Event::Census(census.context("no census")?))?);
        }
    }
}
